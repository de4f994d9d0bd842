"""Acting on all the matches of a query."""

from typing import Any

from django.forms import Form
from django.http import HttpResponse, HttpResponseRedirect

from aenv_common.api.errors import BadRequest, NotFound
from sandboxes import bulk
from sandboxes.console.forms import sandboxes as forms
from sandboxes.console.pages import FORM, WRITE, Visit, page
from sandboxes.console.queries import listing, search
from sandboxes.console.views.sandboxes.fleet import matches_of
from sandboxes.models import BulkJob, Role, Sandbox

SAMPLE_SIZE = 5
MAX_FAILURES_SHOWN = 1000


def _access(visit: Visit, job_id: str) -> BulkJob:
    job = visit.team.bulk_jobs.filter(id=job_id).first()
    if job is None:
        raise NotFound("There is no such job. One that is not confirmed is dropped after a while.")
    return job


@page(Role.MEMBER, WRITE)
def draft(visit: Visit) -> HttpResponse:
    posted = visit.request.POST
    if posted.get("action") not in BulkJob.Action.values:
        raise BadRequest(f"action must be one of: {', '.join(BulkJob.Action.values)}.")
    query = posted.get("q", "")
    matches = matches_of(visit, search.parse(query))
    if selected := [each for each in posted.getlist("sandbox") if each]:
        if len(selected) > listing.PAGE_SIZE or not all(each.isalnum() for each in selected):
            raise BadRequest(f"Select at most {listing.PAGE_SIZE} sandboxes, by their IDs.")
        matches, query = Sandbox.objects.of(visit.team).filter(id__in=selected), "a selection"
    job = bulk.draft(visit.team, BulkJob.Action(posted["action"]), matches, query)
    # A plain redirect keeps the next form in the dialog. `visit.go` would load it as a page.
    return HttpResponseRedirect(visit.url("confirm_job", job.id), status=303)


@page(Role.MEMBER, FORM)
def confirm(visit: Visit, job_id: str) -> HttpResponse:
    job = _access(visit, job_id)

    def start(asked: dict[str, Any]) -> HttpResponse:
        bulk.confirm(job, asked.get("timeout_s", 0))
        return visit.go("job", job.id)

    kinds = {"kill": forms.counted_kill(job.total), "pause": Form}
    title = f"{job.get_action_display()} {job.total:,} sandbox{'' if job.total == 1 else 'es'}"
    sample = Sandbox.objects.filter(id__in=job.sandbox_ids[:SAMPLE_SIZE]).order_by("-created_at")
    return visit.form(
        kinds.get(job.action, forms.Lifetime),
        start,
        template="confirm_job",
        title=title,
        submit=title if job.total else "",
        danger=job.action == BulkJob.Action.KILL,
        job=job,
        sample=listing.rows_of(sample),
        others=max(job.total - SAMPLE_SIZE, 0),
    )


@page(Role.VIEWER)
def job(visit: Visit, job_id: str) -> HttpResponse:
    found = _access(visit, job_id)
    failures = list(found.failures.items())
    done = found.tried - len(failures)
    shares = [("running", done), ("failed", len(failures)), ("untried", found.total - found.tried)]
    return visit.render("job", job=found, failures=failures[:MAX_FAILURES_SHOWN], done=done, shares=shares)


@page(Role.MEMBER, WRITE)
def cancel(visit: Visit, job_id: str) -> HttpResponse:
    bulk.cancel(_access(visit, job_id))
    return visit.go("job", job_id)
