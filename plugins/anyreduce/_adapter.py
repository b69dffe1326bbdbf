"""All that the adapters may import from the core, beside its public API. It is not public."""

from anyreduce._backends.failures import tell_progress_by
from anyreduce._backends.interface import Backend, broadcast_object, gather_objects
from anyreduce._ddp import parity
from anyreduce._ddp.replica import DDP_OPTIONS, Replica
from anyreduce._ddp.state import (
    average_gradients,
    broadcast_all,
    refuse_sync_batch_norm,
    shared_buffers,
    synchronize_state,
)
from anyreduce._devices.discovery import Machine, host_id, this_machine
from anyreduce._devices.placement import (
    DeviceLike,
    best_kind,
    facts_of,
    locate,
    make_current,
    parse_device,
    require_consistent_numbers,
    require_on_device,
    resolve,
)
from anyreduce._errors import DependencyError, is_timeout, timeout_error
from anyreduce._facts import RankFacts
from anyreduce._group import backend_of, current_group, lifetime_of
from anyreduce._init.api import init_group, init_single_rank
from anyreduce._launch.api import run_ranks
from anyreduce._legacy import OldModule
from anyreduce._log import announce, count, log, note_once, summarize
from anyreduce._options import (
    DEFAULT_TIMEOUT,
    VARIABLES,
    Options,
    TimeoutLike,
    refuse_unknown,
    suggest,
    switch_from_environment,
)
from anyreduce._patch import Stock, named_arguments, patch, replace, setting
from anyreduce._plan import announce_once, uses_torch_distributed
from anyreduce._process.serving import is_serving
from anyreduce._process.supervisor import Failure, first_cause, is_secondary
from anyreduce._process.timeouts import POLL_INTERVAL, Stopwatch, polling
from anyreduce._rendezvous.config import RendezvousConfig, new_token
from anyreduce._rendezvous.deadline import call_timeout
from anyreduce._rendezvous.environment import (
    STARTER_VARIABLE,
    TOKEN_VARIABLE,
    config_from_address,
    job_token,
)
from anyreduce._rendezvous.sockets import LOOPBACK
from anyreduce._split.api import run_beside, run_step, unsplit
from anyreduce._split.options import SplitOptions
from anyreduce._split.structures import moved
from anyreduce._table import Name, Patch, Table, install, install_on_import
from anyreduce._tensors.descriptions import describe_set
from anyreduce._torch.autograd import after_backward
from anyreduce._versions import LIGHTNING, RAY, Dependency, warn_if_untested
