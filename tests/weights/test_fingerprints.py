import torch

from timm_hybrids.weights.fingerprints import fingerprint_of


def test_the_digests_that_configs_store_never_change():
    kernel = (
        (torch.arange(30_000.0) / 7)
        .view(30, 10, 10, 10)
        .contiguous(memory_format=torch.channels_last)
    )
    state = {
        "a": kernel,
        "n": torch.tensor(70_001),
        "head.weight": torch.arange(9000.0).view(3, -1) / 3,
    }
    assert fingerprint_of(state, {"classifier": "head"}) == (
        (2647320121, "3b4fdabe31a1b6dc", "aa510b062706f28b", "0712aeaf37664a7b"),
        (3533542742, "eecd96252671cc28", "52cb40421b7ec40e", "baffc27c2c9138e9"),
    )
