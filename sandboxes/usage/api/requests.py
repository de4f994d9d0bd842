"""What the usage routes accept."""

from decimal import Decimal
from typing import Any

from rest_framework import serializers

from aenv_common.api.forms import Form
from aenv_common.costs.money import CURRENCIES, LARGEST, PLACES
from aenv_common.costs.prices import HOURS_A_MONTH
from sandboxes.api.requests import MetadataQuery

MAX_GROUPS = 10_000


class Number(serializers.DecimalField):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(LARGEST.adjusted() + PLACES, PLACES, **arguments)

    def to_internal_value(self, data: Any) -> Decimal:
        return super().to_internal_value(data).normalize()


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


class NewNodePrice(Form):
    amount = Number()
    currency = serializers.ChoiceField(CURRENCIES)
    hours = Number(default=HOURS_A_MONTH, help_text="How many hours the amount pays for.")


class NewStorePrice(Form):
    currency = serializers.ChoiceField(CURRENCIES)
    gibMonth = Number(source="gib_month", help_text="For keeping a GiB for 720 hours.")
    thousandReads = Number(source="thousand_reads", default=Decimal(0), help_text="GET and HEAD requests.")
    thousandWrites = Number(source="thousand_writes", default=Decimal(0), help_text="PUT and LIST requests.")
    gibRead = Number(source="gib_read", default=Decimal(0), help_text="Traffic out of the store.")
