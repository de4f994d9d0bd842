from collections.abc import Callable
from typing import Any

from django import forms
from rest_framework import serializers

from sandboxes import limits
from sandboxes.api.requests import NewSandbox

LIFETIMES_S = {300: "5 minutes", 900: "15 minutes", 3600: "1 hour", 6 * 3600: "6 hours", 24 * 3600: "24 hours"}
# From this many on, a kill has to be confirmed by typing the count.
LARGE_KILL = 10


def _lifetime(label: str) -> forms.Field:
    return forms.TypedChoiceField(label=label, choices=list(LIFETIMES_S.items()), coerce=int, initial=3600)


class Launch(forms.Form):
    template = forms.CharField(
        label="Template or snapshot", max_length=300, widget=forms.TextInput({"list": "suggestions"})
    )
    timeout_s = _lifetime("Run for")
    metadata = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 3, "placeholder": "run=grpo-42"}),
        help_text="One key=value a line.",
    )

    def clean_metadata(self) -> dict[str, str]:
        entries = [line.partition("=") for line in self.cleaned_data["metadata"].splitlines() if line.strip()]
        if bad := [key for key, equals, _ in entries if not equals]:
            raise forms.ValidationError(f"{bad[0][:64]!r} is not key=value.")
        return {key.strip(): value.strip() for key, _, value in entries}

    def clean(self) -> dict[str, Any]:
        """Gives the fields of `lifecycle.Options`, and `templateID`, by the API's own rules."""
        if self.errors:
            return self.cleaned_data
        asked = self.cleaned_data
        body = {"templateID": asked["template"], "timeout": asked["timeout_s"], "metadata": asked["metadata"]}
        try:
            return NewSandbox().run_validation(body)
        except serializers.ValidationError as error:
            complaints: Any = error.detail
            raise forms.ValidationError({"metadata": [str(each) for each in complaints["metadata"]]}) from None


class Fork(forms.Form):
    count = forms.IntegerField(label="Copies", min_value=1, max_value=limits.MAX_FORKS, initial=1)
    timeout_s = _lifetime("Run each for")


class Lifetime(forms.Form):
    timeout_s = _lifetime("Run for at least")


def one_service(names: list[str]) -> Callable[..., forms.Form]:
    class OneService(forms.Form):
        service = forms.ChoiceField(choices=[(name, name) for name in names])

    return OneService


def counted_kill(total: int) -> Callable[..., forms.Form]:
    class CountedKill(forms.Form):
        count = forms.CharField(
            label=f"Type {total} to confirm", widget=forms.TextInput({"inputmode": "numeric", "autocomplete": "off"})
        )

        def clean_count(self) -> None:
            if self.cleaned_data["count"].replace(",", "") != str(total):
                raise forms.ValidationError(f"This would kill {total} sandboxes. Type that number to go on.")

    return CountedKill if total >= LARGE_KILL else forms.Form
