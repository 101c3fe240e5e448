"""From options to a runner: find the files, load the weights, and size the pool from the memory that is left."""

from kvgate.engine.checkpoint import find_checkpoint
from kvgate.engine.model.devices import STEP_LIMITS, choose_device, load_decoder
from kvgate.engine.model.families import read_config
from kvgate.engine.model.memory import free_bytes, pool_blocks, step_bytes
from kvgate.engine.model.stored_weights import StoredWeights
from kvgate.engine.options import EngineOptions
from kvgate.engine.runner import DecoderRunner
from kvgate.engine.scheduling.plan import Runner


def load_runner(options: EngineOptions) -> Runner:
    """Raises ValueError for a bad device name, and ModelError if the model cannot run here."""
    target = choose_device(options.device)
    folder = find_checkpoint(options.model, weights=True)
    config = read_config(folder)
    weights = StoredWeights(folder, config)
    decoder = load_decoder(config, weights, target)
    limits = STEP_LIMITS[target.type]
    spare_bytes = free_bytes(target) - step_bytes(config, target, limits.tokens, limits.sequences)
    total_blocks = pool_blocks(options.kv_tokens, spare_bytes, decoder.kv_bytes_per_token, target)
    return DecoderRunner(config, decoder, total_blocks, limits, weights_id=weights.id, device=str(target))
