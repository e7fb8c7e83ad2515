"""From any trainer's checkpoint to a Hub folder."""
