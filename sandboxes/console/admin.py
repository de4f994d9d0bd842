"""Django's admin, for operators. Sandboxes are read-only here, and their actions call `lifecycle`."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from aenv_common.api.errors import ApiError, Forbidden
from sandboxes import lifecycle
from sandboxes.console.guard import refuse
from sandboxes.console.pages import to_sign_in
from sandboxes.models import ApiKey, AuditEntry, BulkJob, Event, Membership, Node, Role, Sandbox, Snapshot, Team
from sandboxes.models.sandboxes import SandboxQuerySet
from sandboxes.teams import accounts, audit
from templates_app.models import Build, Template

# These fields are credentials, or often hold some.
SECRETS = (
    *("envd_token", "traffic_token", "node_token", "control_token", "digest", "registry_login", "password"),
    *("env", "recipe", "base", "request_digest"),
)
MAX_ACTED_ON = 100


class Site(admin.AdminSite):
    site_header = site_title = "aenv"
    index_title = "The database"
    site_url = "/console/"

    def has_permission(self, request: HttpRequest) -> bool:
        audit.actor.set(request.user.get_username())
        return isinstance(request.user, User) and request.user.is_superuser

    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Redirects to the console's sign-in, which limits password guesses."""
        if request.user.is_authenticated:
            return refuse(request, Forbidden("Django's admin is for the installation's operators."))
        return to_sign_in(request)

    def password_change(self, request: HttpRequest, extra_context: Any = None) -> Any:
        response = super().password_change(request, extra_context)
        if response.status_code == HTTPStatus.FOUND:
            audit.record(None, "password.change", request.user.get_username())
        return response


site = Site()


class Records(admin.ModelAdmin):
    """Shows every field but the secrets. Only those in `editable` can be changed."""

    editable: tuple[str, ...] = ()
    removable = False
    show_full_result_count = False

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return tuple(field.name for field in self.opts.fields if field.name not in SECRETS)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return [name for name in self.get_fields(request) if name not in self.editable]

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """A filter on a secret would give it away, a character at a time."""
        return set(lookup.split("__")).isdisjoint(SECRETS) and super().lookup_allowed(lookup, value, request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(self.editable)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.removable

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if not form.changed_data:
            return
        obj.save(update_fields=form.changed_data)
        changes = ", ".join(f"{name} {form.cleaned_data[name]}" for name in form.changed_data)
        audit.record(_team_of(obj), f"admin.change_{self.opts.model_name}", str(obj), changes)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        for obj in queryset:
            audit.record(_team_of(obj), f"admin.delete_{self.opts.model_name}", str(obj))
        return super().log_deletions(request, queryset)


def _team_of(obj: Any) -> Team | None:
    return obj if isinstance(obj, Team) else getattr(obj, "team", None)


class AccountForm(forms.ModelForm):
    def clean(self) -> dict[str, Any]:
        if not (self.cleaned_data["is_active"] and self.cleaned_data["is_superuser"]):
            try:
                accounts.check_other_operator(self.instance)
            except ApiError as error:
                raise forms.ValidationError(error.message) from None
        return self.cleaned_data


# What an account's teams are told when one of its fields takes a value.
ACCOUNT_ACTIONS = {
    ("is_active", True): "account.enable",
    ("is_active", False): "account.disable",
    ("is_superuser", True): "operator.promote",
    ("is_superuser", False): "operator.demote",
}


@admin.register(User, site=site)
class Accounts(Records):
    form = AccountForm
    list_display = ("username", "is_active", "is_superuser", "last_login")
    editable = ("is_active", "is_superuser")

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        for team in Team.objects.filter(memberships__user=obj):
            for name in form.changed_data:
                audit.record(team, ACCOUNT_ACTIONS[name, form.cleaned_data[name]], obj.username, "in Django's admin")
        accounts.follow_rights(obj)


@admin.register(Membership, site=site)
class Memberships(Records):
    list_display = ("user", "team", "role")
    editable = ("role",)
    removable = True

    def save_model(self, request: HttpRequest, obj: Membership, form: Any, change: bool) -> None:
        if form.changed_data:
            accounts.set_role(Membership.objects.get(pk=obj.pk), Role(obj.role), by=cast(User, request.user))

    def delete_model(self, request: HttpRequest, obj: Membership) -> None:
        accounts.set_role(obj, None, by=cast(User, request.user))

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Membership]) -> None:
        for membership in queryset:
            self.delete_model(request, membership)


@admin.register(Sandbox, site=site)
class Sandboxes(Records):
    list_display = ("id", "team", "state", "template_name", "node", "created_at", "end_reason")
    list_filter = ("state", "team", "hidden")
    search_fields = ("=id",)
    ordering = ("-created_at",)
    actions = ("pause", "kill")

    @admin.action(description="Pause the selected sandboxes")
    def pause(self, request: HttpRequest, chosen: SandboxQuerySet) -> None:
        self._act(request, chosen.whole(), lifecycle.pause)

    @admin.action(description="Kill the selected sandboxes")
    def kill(self, request: HttpRequest, chosen: SandboxQuerySet) -> None:
        self._act(request, chosen.whole(), lifecycle.kill)

    def _act(self, request: HttpRequest, chosen: QuerySet[Sandbox], operation: Callable[[Sandbox], object]) -> None:
        if chosen.count() > MAX_ACTED_ON:
            messages.error(request, f"Choose at most {MAX_ACTED_ON}. The console acts on more, in the background.")
            return
        for sandbox in chosen:
            try:
                operation(sandbox)
            except ApiError as error:
                messages.error(request, error.message)
            else:
                audit.record(sandbox.team, f"sandbox.{operation.__name__}", sandbox.id, "in Django's admin")


_OPTIONS: dict[Any, dict[str, Any]] = {
    Team: {
        "list_display": ("name", "max_sandboxes", "max_cpu_count", "max_memory_mib"),
        "editable": ("max_sandboxes", "max_cpu_count", "max_memory_mib"),
    },
    ApiKey: {"list_display": ("name", "hint", "team", "operator", "last_used_at"), "removable": True},
    AuditEntry: {"list_display": ("at", "team", "actor", "action", "target"), "list_select_related": ("team",)},
    BulkJob: {"list_display": ("id", "team", "actor", "action", "total", "status")},
    Event: {"list_display": ("at", "sandbox", "old_state", "new_state", "reason", "actor")},
    Node: {"list_display": ("name", "runtime", "heard_at", "sandbox_count")},
    Snapshot: {"list_display": ("id", "kind", "status", "name", "node", "stored"), "list_filter": ("kind", "status")},
    Template: {"list_display": ("name", "id", "team", "public"), "list_select_related": ("team",)},
    Build: {"list_display": ("id", "template", "status", "created_at")},
}
for model, options in _OPTIONS.items():
    site.register(model, Records, **options)
