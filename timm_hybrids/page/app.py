"""The page's addresses. Each lies behind the token, and an image is only ever named by its row."""

import itertools
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from flask import Blueprint, Flask, Response, abort, jsonify, redirect, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from ..errors import ON_COMMAND_LINE, HybridsError, one_line
from .session import Session
from .state import state_of

Value = TypeVar("Value")

HOST = "127.0.0.1"
MOST_REQUEST_BYTES = 2**20
MOST_CARDS = 500
STATIC = Path(__file__).with_name("static")
# Not by the system's table, which on Windows may call a script plain text.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _new_token() -> str:
    return secrets.token_hex(16)


@dataclass
class Access:
    """Who may come in.

    Other users of the machine can see a browser's command line. So the browser is started with a
    `ticket`, which leads to the token once.
    """

    port: int
    token: str = field(default_factory=_new_token)
    ticket: str | None = field(default_factory=_new_token)

    def address(self, secret: str | None) -> str:
        return f"http://{HOST}:{self.port}/{secret}/"

    def admit(self) -> ResponseReturnValue | None:
        """Comes before every request. None lets it through."""
        port = "" if self.port == 80 else f":{self.port}"
        host = request.headers.get("Host")
        if host not in (f"{HOST}{port}", f"localhost{port}"):
            abort(403, "This page answers only at the address that the command printed.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            abort(403, "This page takes no requests from other sites.")
        secret = request.path.split("/")[1].encode(errors="replace")
        if self.ticket and secrets.compare_digest(secret, self.ticket.encode()):
            self.ticket = None
            return redirect(f"/{self.token}/")
        if not secrets.compare_digest(secret, self.token.encode()):
            abort(403, "Open the whole address that the command printed; it is new at each start.")
        return None


def _checked(value: object, kind: type[Value]) -> Value:
    if type(value) is not kind:
        abort(400, "The request is malformed; reload the page.")
    return value


def _field(name: str, kind: type[Value]) -> Value:
    return _checked(_checked(request.get_json(), dict).get(name), kind)


def _row(session: Session, value: object) -> int:
    row = _checked(value, int)
    if not session.shows(row):
        abort(404, "There is no such image.")
    return row


def _rows(session: Session) -> list[int]:
    return [_row(session, value) for value in _field("rows", list)]


def _label(session: Session) -> int:
    labels = {}
    seen = {}
    for change in _field("changes", list):
        row = _row(session, _checked(change, dict).get("row"))
        labels[row] = _checked(change.get("label"), str)
        seen[row] = change.get("seen")
    return session.label(labels, seen)


def _act(session: Session, action: str) -> dict[str, Any]:
    """Does what the page asks for, and gives the answer."""
    match action:
        case "label":
            return {"step": _label(session)}
        case "skip":
            return {"step": session.skip(_rows(session))}
        case "keep":
            return {"step": session.keep(_rows(session))}
        case "undo":
            return {"rows": session.undo(_field("step", int))}
        case "rename-class":
            return {"step": session.rename_class(_field("name", str), _field("to", str))}
        case "merge-class":
            return {"step": session.merge_class(_field("name", str), _field("into", str))}
        case "list-class":
            return {"rows": session.rows_of(_field("name", str))}
        case "save":
            return {"started": session.save(_field("out", str), _field("replace", bool))}
        case "add-class":
            session.add_class(_field("name", str))
        case "remove-class":
            session.remove_class(_field("name", str))
        case "show-skipped":
            session.show_skipped()
        case "find-similar":
            session.find_similar(_row(session, _field("row", int)))
        case "find-doubts":
            session.find_doubts()
        case _:
            abort(404)
    return {}


def _routes(session: Session) -> Blueprint:
    routes = Blueprint("page", __name__)
    files = {path.name: path for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES}

    serials = itertools.count(1)

    def reply(answer: dict[str, Any], problem: str | None = None) -> Response:
        """Each reply has the whole state, and a serial by which a tab drops one that comes late."""
        asked = request.args.getlist("row", int)[:MOST_CARDS]
        rows = list(filter(session.shows, asked))
        state = state_of(session, rows, request.args.get("like", type=int), problem)
        return jsonify(answer=answer, state=asdict(state), serial=next(serials))

    @routes.get("/")
    @routes.get("/static/<name>")
    def file(name: str = "index.html") -> Response:
        if name not in files:
            abort(404)
        return Response(files[name].read_bytes(), mimetype=MEDIA_TYPES[files[name].suffix])

    @routes.get("/<any(thumbnail, image):size>/<int:row>")
    def image(size: str, row: int) -> Response:
        encode = session.pictures.thumbnail if size == "thumbnail" else session.pictures.full_size
        encoded = encode(_row(session, row))
        return Response(encoded.content, mimetype=encoded.media_type)

    @routes.get("/state")
    def state() -> Response:
        with session.lock:
            try:
                session.refresh()
            except HybridsError as error:
                return reply({}, problem=str(error))
            return reply({})

    @routes.post("/<action>")
    def act(action: str) -> Response:
        _checked(request.get_json(), dict)  # No form of another site can send JSON.
        with session.lock:
            session.refresh()
            return reply(_act(session, action))

    return routes


def make_app(session: Session, access: Access) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.before_request(access.admit)
    app.register_blueprint(_routes(session), url_prefix=f"/{access.token}")

    @app.before_request
    def speak_of_flags() -> None:
        ON_COMMAND_LINE.set(True)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    @app.errorhandler(HybridsError)
    @app.errorhandler(OSError)
    def refuse(error: Exception) -> Response:
        return Response(one_line(error), status=409, mimetype="text/plain")

    @app.errorhandler(HTTPException)
    def reject(error: HTTPException) -> Response:
        return Response(error.description, status=error.code, mimetype="text/plain")

    return app
