"""What the console and the gateway share about files that move through the gateway."""

from msgspec import Struct

# Marks a response of the console as a `Grant`. Any other response is a refusal, and goes to the browser.
GRANT_HEADER = "X-Aenv-Grant"
# Marks a request of the gateway that only asks whether the user may go on. If so, it gets 204.
RECHECK_HEADER = "X-Aenv-Recheck"
# On a request of the gateway: a `Failure`, as JSON and percent-encoded. The answer is the page that explains it.
FAILURE_HEADER = "X-Aenv-Failure"


class Grant(Struct, frozen=True):
    """A permit for one upload or download. It holds no secret."""

    sandbox_id: str
    path: str
    # The page to go to after an upload.
    then: str
    # Set for an image that is to be shown in the page, not saved.
    image_type: str | None
    # What the audit trail has recorded it as.
    action: str


class Failure(Struct, frozen=True):
    """Why a transfer that was granted did not take place."""

    grant: Grant
    status: int
    message: str
