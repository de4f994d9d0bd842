"""The forms of the cost pages. `aenv_common.costs` checks each number again."""

from decimal import Decimal
from typing import Any

from django import forms

from aenv_common.costs.money import CURRENCIES, LARGEST, PLACES
from aenv_common.costs.prices import CPU_RULES, HOURS_A_MONTH, MAX_NAME_CHARS, MAX_PROVIDERS, STATES

_MEASURED = {"placeholder": "measured"}
_CURRENCY = forms.ChoiceField(choices=[(currency, currency) for currency in CURRENCIES], initial="USD")


def _amount(label: str, attributes: dict[str, str] | None = None, **arguments: Any) -> forms.DecimalField:
    widget = forms.NumberInput({"step": "any", **(attributes or {})})
    return forms.DecimalField(
        label=label, min_value=Decimal(0), max_value=LARGEST, decimal_places=PLACES, widget=widget, **arguments
    )


class WhatIf(forms.Form):
    count = forms.IntegerField(label="Sandboxes at once", min_value=1, max_value=int(LARGEST), initial=300)
    hours = _amount("Hours", initial=HOURS_A_MONTH)
    cpu = _amount("vCPUs each", initial=4)
    memory_gib = _amount("Memory each, GiB", initial=8)
    host_cpu = _amount("Host vCPUs", initial=128)
    host_memory_gib = _amount("Host memory, GiB", initial=512)
    host_price = _amount(f"Host price, {HOURS_A_MONTH} h")
    currency = _CURRENCY
    cpu_ratio = _amount("Minimum CPU ratio", _MEASURED, required=False)
    memory_ratio = _amount("Minimum memory ratio", _MEASURED, required=False)
    mean_cpu_ratio = _amount("Mean CPU ratio", _MEASURED, required=False)


class NodePrice(forms.Form):
    side_by_side = ("currency", "hours")

    amount = _amount("Price", required=False, help_text="It holds for the node's past too. Empty takes the price away.")
    currency = _CURRENCY
    hours = _amount("For every, hours", initial=HOURS_A_MONTH)


class StorePrice(forms.Form):
    side_by_side = ("thousand_reads", "thousand_writes")

    gib_month = _amount(
        f"A GiB, for {HOURS_A_MONTH} h",
        required=False,
        help_text="It holds for the past too. Empty takes all prices away.",
    )
    currency = _CURRENCY
    thousand_reads = _amount("1,000 reads (GET, HEAD)", initial=0)
    thousand_writes = _amount("1,000 writes (PUT, LIST)", initial=0)
    gib_read = _amount("A GiB read", initial=0)


class ProviderPrice(forms.Form):
    """Its fields have the names that a price list's JSON has."""

    name = forms.CharField(label="Provider", max_length=MAX_NAME_CHARS)
    currency = _CURRENCY
    cpuHour = _amount("A vCPU-hour")
    memoryGiBHour = _amount("A GiB-hour")
    cpuRule = forms.ChoiceField(
        label="Bills CPU by", choices=[(rule, rule) for rule in CPU_RULES], initial=CPU_RULES[0]
    )
    billedStates = forms.MultipleChoiceField(
        label="Bills while",
        choices=[(state, state) for state in STATES],
        initial=[STATES[0]],
        widget=forms.CheckboxSelectMultiple,
    )
    remove = forms.BooleanField(required=False)


_Providers = forms.formset_factory(ProviderPrice, extra=1, max_num=MAX_PROVIDERS, absolute_max=MAX_PROVIDERS + 1)


class PriceListForm(forms.Form):
    """Its cleaned data is a price list's JSON."""

    side_by_side = ("date", "cnyPerUsd")

    date = forms.DateField(
        label="In force from",
        widget=forms.DateInput({"type": "date"}),
        help_text="A list of the same date is replaced. Any other date adds a list.",
    )
    cnyPerUsd = _amount("CNY for 1 USD")

    def __init__(self, providers: list[dict[str, Any]], data: Any, **arguments: Any) -> None:
        super().__init__(data, **arguments)
        self.providers = _Providers(data, initial=providers, form_kwargs={"label_suffix": ""})

    def clean(self) -> dict[str, Any]:
        if not self.providers.is_valid() or self.errors:
            raise forms.ValidationError("Mend the marked fields.")
        kept = [dict(row) for row in self.providers.cleaned_data if row and not row["remove"]]
        for row in kept:
            del row["remove"]
        return self.cleaned_data | {"date": self.cleaned_data["date"].isoformat(), "providers": kept}
