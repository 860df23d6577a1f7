"""`observations`: the digests and statistics of what a step's model received and computed."""

from gradstore.errors import NotFoundError
from gradstore.history.revisions import Revision, label, resolve
from gradstore.runs.observations import Observation as Observation
from gradstore.runs.observations import read_observations
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of


def observations(store: Store, revision: Revision) -> list[Observation]:
    """List a recorded step's inputs and, with `modules=True`, each module's outputs and gradients, as they occurred.

    Raises NotFoundError for an unknown revision, or one that has no observations.

        pandas.DataFrame(tl.observations(store, "run@40")).query("kind == 'output'").nlargest(5, "max_abs")
    """
    with no_fork():
        observed = read_observations(resolve(context_of(store).database, revision))
    if not observed:
        raise NotFoundError(f"{label(revision)} has no observations; only the steps of a recorded PyTorch model do")
    return observed.rows
