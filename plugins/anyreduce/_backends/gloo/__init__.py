"""Backend "gloo": `flat` between all ranks, or a `hierarchy` with shm inside each host."""

from anyreduce._backends.gloo.flat import Gloo
from anyreduce._backends.gloo.hierarchy import Hierarchy
from anyreduce._backends.interface import Backend, BackendContext
from anyreduce._backends.shm.backend import explain_os_errors
from anyreduce._rendezvous.deadline import let_threads_see_ctrl_c
from anyreduce._table import install_on_import
from anyreduce._torch.table import OUR_GLOO


def open_gloo(context: BackendContext) -> Backend:
    install_on_import(OUR_GLOO)
    rendezvous, store, timeout = context.rendezvous, context.store, context.rendezvous.timeout
    assert store
    place = store, rendezvous.rank, rendezvous.monitor.names[: rendezvous.world_size], timeout
    address = rendezvous.agree_on_own_address()
    rendezvous.keep_open = True  # For a rank that fails to say why.
    let_threads_see_ctrl_c()
    if context.reduction != "hierarchical":
        return rendezvous.monitor.run(lambda: Gloo(*place, address), timeout)
    with explain_os_errors(rendezvous, fix='reduction="cpu"'):
        return rendezvous.monitor.run(lambda: Hierarchy(context, address), timeout)
