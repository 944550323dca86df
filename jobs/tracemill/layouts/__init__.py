"""The shapes of a published row, by the manifest's name for each."""

from tracemill.layouts.base import Layout
from tracemill.layouts.messages import Messages
from tracemill.layouts.preference import Preference
from tracemill.layouts.responses import Responses
from tracemill.layouts.rows import Rows

LAYOUTS: dict[str, type[Layout]] = {
    "messages": Messages,
    "responses": Responses,
    "rows": Rows,
    "preference": Preference,
}
