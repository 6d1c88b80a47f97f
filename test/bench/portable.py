"""The portable edition, against the stock call and the usual wrapper."""

from cluster import Cluster
from cost import BARE, OUR_TREE, OURS, WRAPPED, WRAPPER, throughput, transaction
from installation import PORTABLE
from measure import connect, one_core


def portable(server):
    ours, stock = transaction(OURS.format(":id")), transaction(BARE.format(":id"))
    with Cluster(server.installation, tcp=True) as plain, one_core(plain):
        with connect(plain) as conn:
            conn.execute(PORTABLE.read_text())
            conn.execute(WRAPPER)
        for name, scripts, target in [
                ("a lock, against a bare key", [ours, stock], 0.7),
                ("three levels, against one bare key", [transaction(OUR_TREE), stock], 0.45),
                ("a lock, against a wrapper with statistics",
                 [ours, transaction(WRAPPED.format(":id"))], 1)]:
            yield throughput(plain, f"Portable edition: {name}", scripts, rounds=3, at_least=target)
