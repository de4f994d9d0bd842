"""What the usage routes accept."""

from decimal import Decimal
from typing import Any

from rest_framework import serializers
from rest_framework.request import Request

from aenv_common.api.forms import Form
from aenv_common.costs.money import CURRENCIES, LARGEST, PLACES
from aenv_common.costs.prices import HOURS_A_MONTH
from sandboxes.api.requests import MetadataQuery
from sandboxes.usage.prices import parse_since
from sandboxes.usage.scope import one_value_each

MAX_GROUPS = 10_000


class Number(serializers.DecimalField):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(LARGEST.adjusted() + PLACES, PLACES, **arguments)

    def to_internal_value(self, data: Any) -> Decimal:
        return super().to_internal_value(data).normalize()


class Since(serializers.CharField):
    """The date of a price."""

    def __init__(self, default_text: str) -> None:
        text = f"A time, which is rounded up to a whole minute, or `start`. By default, {default_text}."
        super().__init__(required=False, help_text=text)

    def to_internal_value(self, data: Any) -> Any:
        return parse_since(super().to_internal_value(data))


class FormatQuery(Form):
    format = serializers.ChoiceField(["json", "csv"], default="json")

    def validate(self, query: dict[str, Any]) -> dict[str, Any]:
        if "table" in query and query["format"] != "csv":
            raise serializers.ValidationError({"table": "It chooses among CSV files. Add format=csv, or leave it out."})
        return query


class PeriodQuery(FormatQuery):
    start = serializers.DateTimeField(required=False, help_text="By default, 30 days before the end.")
    end = serializers.DateTimeField(required=False, help_text="By default, now.")
    node = serializers.CharField(required=False, max_length=255, help_text="A name or an ID. For operators.")


class ScopeQuery(PeriodQuery, MetadataQuery):
    team = serializers.CharField(required=False, max_length=64, help_text="A name or an ID.")

    @classmethod
    def from_query(cls, request: Request) -> dict[str, Any]:
        if len(request.query_params.getlist("metadata")) > 1:
            raise serializers.ValidationError({"metadata": "Give it once, with its `key=value` pairs joined by `&`."})
        return super().from_query(request)

    def validate_metadata(self, text: str) -> dict[str, str]:
        read = super().validate_metadata
        read(text)
        return one_value_each(pair for each in text.split("&") for pair in read(each).items())


class ReportQuery(ScopeQuery):
    groupBy = serializers.CharField(
        default="team", trim_whitespace=False, help_text="`team`, `template`, `node` or `metadata.KEY`."
    )
    currency = serializers.ChoiceField(CURRENCIES, required=False, help_text="By default, that of the nodes' prices.")
    limit = serializers.IntegerField(default=100, min_value=1, max_value=MAX_GROUPS, help_text="How many groups.")
    prices = serializers.DateField(required=False, help_text="The date of a price list.")
    table = serializers.ChoiceField(["split", "providers", "store"], required=False)


class DensityQuery(ScopeQuery):
    table = serializers.ChoiceField(["points", "ratios"], required=False)


class PlanQuery(PeriodQuery):
    count = serializers.IntegerField(min_value=1, max_value=int(LARGEST) - 1, help_text="Sandboxes at once.")
    cpu = Number()
    memoryGiB = Number(source="memory_gib")
    hours = Number()
    hostCpu = Number(source="host_cpu")
    hostMemoryGiB = Number(source="host_memory_gib")
    hostPrice = Number(source="host_price", help_text="For 720 hours.")
    currency = serializers.ChoiceField(CURRENCIES)
    cpuRatio = Number(source="cpu_ratio", required=False, help_text="The minimum. By default, as measured.")
    memoryRatio = Number(source="memory_ratio", required=False, help_text="The minimum. By default, as measured.")
    meanCpuRatio = Number(source="mean_cpu_ratio", required=False, help_text="By default, as measured.")
    prices = serializers.DateField(required=False, help_text="The date of a price list.")


class PriceQuery(Form):
    since = Since("every price")


class NewPrice(Form):
    since = Since("the start for a first price, and the next minute for any other")


class NewNodePrice(NewPrice):
    amount = Number()
    currency = serializers.ChoiceField(CURRENCIES)
    hours = Number(default=HOURS_A_MONTH, help_text="How many hours the amount pays for.")


class NewStorePrice(NewPrice):
    currency = serializers.ChoiceField(CURRENCIES)
    gibMonth = Number(source="gib_month", help_text="For keeping a GiB for 720 hours.")
    thousandReads = Number(source="thousand_reads", default=Decimal(0), help_text="GET and HEAD requests.")
    thousandWrites = Number(source="thousand_writes", default=Decimal(0), help_text="PUT and LIST requests.")
    gibRead = Number(source="gib_read", default=Decimal(0), help_text="Traffic out of the store.")
