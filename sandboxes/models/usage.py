"""What nodes have metered, summed over spans of time. Only `sandboxes.usage` writes these tables.

Times are seconds since the epoch. Rows name nodes, teams and sandboxes without referring to them, so that a past
period adds up the same whatever is deleted later.
"""

from django.db import connection, models

from sandboxes.models.nodes import Node


class Span(models.IntegerChoices):
    """A row's length in seconds."""

    MINUTE = 60
    HOUR = 3600
    DAY = 86400
    # Since the first sample. Never pruned, so that Prometheus's counters only grow.
    EVER = 0


class Stream(models.Model):
    """Which samples have arrived of one numbered series. A node begins a new series if it loses its count."""

    node = models.ForeignKey(Node, on_delete=models.CASCADE, related_name="+", db_index=False)
    name = models.CharField(max_length=32)
    # Sorted [first, last] pairs of numbers. There is one pair unless samples are missing.
    received = models.JSONField(default=list)
    heard_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["node", "name"], name="stream_of_node")]


class Sample(models.Model):
    """A `UsageSample` that has yet to be rolled up."""

    node_id = models.CharField(max_length=20)
    body = models.BinaryField()


class Subtotal(models.Model):
    """What a roll-up of some nodes' samples has yet to add to the rows that all nodes share."""

    body = models.BinaryField()


class Books(models.Model):
    """The roll-up's own state, in a single row. Whoever writes the usage tables first holds it in one of three ways."""

    # For each span, when the oldest rows that are still kept begin.
    kept_from = models.JSONField(default=dict)
    last_event_id = models.BigIntegerField(default=0)
    # For each operation and outcome, a histogram of how long it took.
    latencies = models.JSONField(default=dict)
    # The names of the store's reports that were added up last.
    counted_tallies = models.JSONField(null=True)

    @classmethod
    def current(cls) -> "Books":
        return cls.objects.filter(pk=1).first() or cls(pk=1)

    @classmethod
    def locked(cls) -> "Books":
        """Keeps everyone else out, as a change of a price or of the retention must."""
        return cls.objects.select_for_update().get_or_create(pk=1)[0]

    @classmethod
    def for_totals(cls) -> "Books":
        """For writing this row, and the rows of teams and of the cluster. It holds up no node's roll-up."""
        return cls.objects.select_for_update(no_key=True).get_or_create(pk=1)[0]

    @classmethod
    def steady(cls) -> "Books":
        """For a node's roll-up. Any number may hold it at once, and only `locked` waits for them."""
        clause = " FOR KEY SHARE" if connection.vendor == "postgresql" else ""
        return next(iter(cls.objects.raw(f"SELECT * FROM {cls._meta.db_table}{clause}")), None) or cls.locked()


class Ledger(models.Model):
    """Sums that can be added to in any order. A row without a team is idle capacity, and has only a share."""

    span = models.IntegerField(choices=Span)
    start = models.BigIntegerField()
    team_id = models.CharField(max_length=36)
    # The price of the node, as text. Empty if it has none.
    tariff = models.CharField(max_length=64)

    # The fraction of a node that was used, multiplied by the time for which it was used.
    share_us = models.BigIntegerField()
    running_ms = models.BigIntegerField()
    hibernated_ms = models.BigIntegerField()
    paused_ms = models.BigIntegerField()
    # Those three times, multiplied by the sandbox's vCPUs and by its memory size.
    running_cpu_ms = models.BigIntegerField()
    hibernated_cpu_ms = models.BigIntegerField()
    paused_cpu_ms = models.BigIntegerField()
    running_mib_s = models.BigIntegerField()
    hibernated_mib_s = models.BigIntegerField()
    paused_mib_s = models.BigIntegerField()
    # What was really used.
    cpu_us = models.BigIntegerField()
    memory_mib_s = models.BigIntegerField()
    disk_mib_s = models.BigIntegerField()
    received_bytes = models.BigIntegerField()
    sent_bytes = models.BigIntegerField()

    class Meta:
        abstract = True


class SandboxUsage(Ledger):
    """One sandbox on one node. Rows that span `EVER` are for a whole team on one node.

    If the node's price changes within a span, the rest of that span is another row, which starts at the change.
    """

    node_id = models.CharField(max_length=20)
    sandbox_id = models.CharField(max_length=20)
    template = models.CharField(max_length=255)

    KEY = ("span", "start", "node_id", "team_id", "sandbox_id")

    class Meta:
        indexes = [models.Index(fields=["node_id", "span", "start"], name="usage_on_node")]
        constraints = [
            models.UniqueConstraint(
                fields=["span", "start", "node_id", "team_id", "sandbox_id"], name="usage_of_sandbox"
            )
        ]


class TeamUsage(Ledger):
    """`SandboxUsage` summed over sandboxes and nodes of one price, so that its size depends on neither."""

    KEY = ("span", "start", "team_id", "tariff")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["span", "start", "team_id", "tariff"], name="usage_of_team")]


class HostUsage(models.Model):
    """One node, or with an empty `node_id` the whole cluster."""

    node_id = models.CharField(max_length=20)
    span = models.IntegerField(choices=Span)
    start = models.BigIntegerField()
    # How much of the span has samples, and how much of it has ones that were watched from end to end.
    metered_ms = models.BigIntegerField(default=0)
    watched_ms = models.BigIntegerField(default=0)

    # Sums over the watched time.
    sandbox_ms = models.BigIntegerField(default=0)
    cpu_allocated_us = models.BigIntegerField(default=0)
    cpu_sandboxes_us = models.BigIntegerField(default=0)
    cpu_host_us = models.BigIntegerField(default=0)
    cpu_capacity_us = models.BigIntegerField(default=0)
    memory_allocated_mib_s = models.BigIntegerField(default=0)
    memory_sandboxes_mib_s = models.BigIntegerField(default=0)
    memory_host_mib_s = models.BigIntegerField(default=0)
    memory_capacity_mib_s = models.BigIntegerField(default=0)
    disk_mib_s = models.BigIntegerField(default=0)
    received_bytes = models.BigIntegerField(default=0)
    sent_bytes = models.BigIntegerField(default=0)

    # For an hour or a day, the distribution of its minutes' ratios. See `sandboxes.usage.ratios`.
    ratios = models.JSONField(default=dict)

    class Meta:
        indexes = [models.Index(fields=["span", "start"], name="host_usage_age")]
        constraints = [models.UniqueConstraint(fields=["node_id", "span", "start"], name="usage_of_host")]


class StoreSize(models.Model):
    """The object store's size, from when a collection found that it had changed."""

    at = models.BigIntegerField(primary_key=True)
    stored_bytes = models.BigIntegerField()


class StoreUsage(models.Model):
    """The requests to the object store in one hour."""

    start = models.BigIntegerField(primary_key=True)
    reads = models.BigIntegerField(default=0)
    writes = models.BigIntegerField(default=0)
    read_bytes = models.BigIntegerField(default=0)


class DatedPrice(models.Model):
    """Change it through `sandboxes.usage.recording.pricing`, which reprices a node's usage to match."""

    # A node's ID, or "store".
    owner = models.CharField(max_length=20)
    since = models.BigIntegerField()
    # The price, as JSON.
    tariff = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "since"], name="price_of_date")]


class StoredPriceList(models.Model):
    date = models.DateField(primary_key=True)
    document = models.JSONField()
