"""The forms of the cost pages. `aenv_common.costs` checks each number again."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from django import forms

from aenv_common.costs.money import CURRENCIES, LARGEST, PLACES
from aenv_common.costs.prices import CPU_RULES, HOURS_A_MONTH, MAX_NAME_CHARS, MAX_PROVIDERS, STATES
from sandboxes.usage.scope import EARLIEST, LATEST

_MEASURED = {"placeholder": "measured"}
_CURRENCY = forms.ChoiceField(choices=[(currency, currency) for currency in CURRENCIES], initial="USD")


def _above_zero(value: Decimal) -> None:
    if value <= 0:
        raise forms.ValidationError("Enter a number above 0.")


def _not_negative(value: Decimal) -> None:
    if value < 0:
        raise forms.ValidationError("Enter 0 or more.")


def _not_too_large(value: Decimal) -> None:
    if value >= LARGEST:
        raise forms.ValidationError(f"Enter a number below {LARGEST:,}.")


def _in_range(moment: datetime) -> None:
    if not EARLIEST <= moment <= LATEST:
        raise forms.ValidationError(f"Enter a time from {EARLIEST.year} to {LATEST.year}.")


def _amount(
    label: str, attributes: dict[str, str] | None = None, *, may_be_zero: bool = False, **arguments: Any
) -> forms.DecimalField:
    widget = forms.NumberInput({"step": "any", "min": "0", **(attributes or {})})
    validators = [_not_negative if may_be_zero else _above_zero, _not_too_large]
    return forms.DecimalField(label=label, decimal_places=PLACES, validators=validators, widget=widget, **arguments)


def _price(label: str, **arguments: Any) -> forms.DecimalField:
    return _amount(label, may_be_zero=True, **arguments)


def _time(label: str) -> forms.DateTimeField:
    widget = forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M")
    return forms.DateTimeField(label=f"{label}, UTC", required=False, validators=[_in_range], widget=widget)


class WhatIf(forms.Form):
    count = forms.IntegerField(label="Sandboxes at once", min_value=1, max_value=int(LARGEST) - 1, initial=300)
    hours = _amount("Hours", initial=HOURS_A_MONTH)
    cpu = _amount("vCPUs each", initial=4)
    memory_gib = _amount("Memory each, GiB", initial=8)
    host_cpu = _amount("Host vCPUs", initial=128)
    host_memory_gib = _amount("Host memory, GiB", initial=512)
    host_price = _price(f"Host price, {HOURS_A_MONTH} h")
    currency = _CURRENCY
    cpu_ratio = _amount("Minimum CPU ratio", _MEASURED, required=False)
    memory_ratio = _amount("Minimum memory ratio", _MEASURED, required=False)
    mean_cpu_ratio = _amount("Mean CPU ratio", _MEASURED, required=False)
    start = _time("Measure from")
    end = _time("Measure until")

    RATIOS = ("cpu_ratio", "memory_ratio", "mean_cpu_ratio")

    def __init__(self, data: Any, *, may_measure: bool) -> None:
        super().__init__(data, label_suffix="")
        if not may_measure:
            del self.fields["start"], self.fields["end"]
            for name in self.RATIOS:
                self.fields[name].required = True
                del self.fields[name].widget.attrs["placeholder"]

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        if all(map(given.get, self.RATIOS)) and (given.get("start") or given.get("end")):
            raise forms.ValidationError("Nothing is measured when all three ratios are given. Empty one, or the times.")
        return given


class NodePrice(forms.Form):
    side_by_side = ("currency", "hours")

    amount = _price("Price")
    currency = _CURRENCY
    hours = _amount("For every, hours", initial=HOURS_A_MONTH)
    since = _time("In force from")


class StorePrice(forms.Form):
    side_by_side = ("thousand_reads", "thousand_writes")

    gib_month = _price(f"A GiB, for {HOURS_A_MONTH} h")
    currency = _CURRENCY
    thousand_reads = _price("1,000 reads (GET, HEAD)", initial=0)
    thousand_writes = _price("1,000 writes (PUT, LIST)", initial=0)
    gib_read = _price("A GiB read", initial=0)
    since = _time("In force from")


class ProviderPrice(forms.Form):
    """Its fields have the names that a price list's JSON has."""

    name = forms.CharField(label="Provider", max_length=MAX_NAME_CHARS)
    currency = _CURRENCY
    cpuHour = _price("A vCPU-hour")
    memoryGiBHour = _price("A GiB-hour")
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

    def clean_name(self) -> str:
        if not self.cleaned_data["name"].isprintable():
            raise forms.ValidationError("Use only printable characters.")
        return self.cleaned_data["name"]

    def clean_billedStates(self) -> list[str]:
        if "running" not in self.cleaned_data["billedStates"]:
            raise forms.ValidationError("Every provider bills while a sandbox is running. Tick that too.")
        return [state for state in STATES if state in self.cleaned_data["billedStates"]]


_Providers = forms.formset_factory(ProviderPrice, extra=1, max_num=MAX_PROVIDERS, absolute_max=MAX_PROVIDERS + 1)


class PriceListForm(forms.Form):
    """Its cleaned data is a price list's JSON."""

    side_by_side = ("date", "cnyPerUsd")

    date = forms.DateField(
        label="In force from",
        widget=forms.DateInput({"type": "date"}),
        help_text="Keep the date to correct this list. Another adds a list.",
    )
    cnyPerUsd = _amount("CNY for 1 USD")

    def __init__(self, providers: list[dict[str, Any]], data: Any, **arguments: Any) -> None:
        super().__init__(data, **arguments)
        self.providers = _Providers(data, initial=providers, form_kwargs={"label_suffix": ""})

    def clean(self) -> dict[str, Any]:
        if not self.providers.is_valid() or self.errors:
            raise forms.ValidationError("Mend the marked fields.")
        kept = [dict(row) for row in self.providers.cleaned_data if row and not row["remove"]]
        if not 0 < len(kept) <= MAX_PROVIDERS:
            raise forms.ValidationError(f"A list has from 1 to {MAX_PROVIDERS} providers.")
        for row in kept:
            del row["remove"]
        return self.cleaned_data | {"date": self.cleaned_data["date"].isoformat(), "providers": kept}
