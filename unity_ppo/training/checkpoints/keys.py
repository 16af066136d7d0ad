"""Maps the attribute names in a state dict's paths to the keys that checkpoints store."""

from torch import nn

from unity_ppo.algorithms.rewards.curiosity import Curiosity
from unity_ppo.algorithms.rewards.gail import GAIL
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import Critic, PocaCritic
from unity_ppo.networks.attention import EntityEncoder, ResidualSelfAttention
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.encoders import CustomEncoder, ObservationEncoder
from unity_ppo.networks.normalizer import ObservationNormalizer

# Maps each class to {attribute name: stored name}. Other attributes are stored unchanged.
# Stored names never change, so renaming an attribute requires an entry here.
STORED_NAMES: dict[type[nn.Module], dict[str, str]] = {
    Actor: {"backbone": "body", "recurrent_core": "memory", "log_std": "log_deviation"},
    Critic: {"backbone": "body", "recurrent_core": "memory"},
    PocaCritic: {
        "observation_embedding": "observer",
        "observation_action_embedding": "doer",
        "recurrent_core": "memory",
        "max_group_size": "largest_group",
    },
    Backbone: {"hyper_linear": "conditioned"},
    ObservationEncoder: {"image_encoders": "images", "entity_encoder": "entities"},
    EntityEncoder: {
        "context_embedding": "context",
        "entity_embeddings": "own",
        "context_projections": "shared",
    },
    ResidualSelfAttention: {"output": "out"},
    ObservationNormalizer: {"std": "deviation"},
    Curiosity: {
        "backbone": "body",
        "forward_model": "next_state",
        "inverse_model": "action",
        "is_trained": "has_learned",
    },
    GAIL: {
        "backbone": "body",
        "latent_mean_head": "latent",
        "latent_std": "noise",
        "logit_head": "verdict",
    },
}

# The per-parameter state of all built-in optimisers. These are literal keys in `Optimizer.state`.
OPTIMIZER_STATE_NAMES = frozenset(
    {"steps", "means", "squares", "peaks", "turned_means", "turned_squares"}
    | {"row_bases", "row_moments", "column_bases", "column_moments"}
)


def to_stored_key(root: nn.Module, path: str) -> str:
    """Return the stored key of `path`, a dotted attribute path relative to `root`.

    Each name is looked up under the class of the module that owns it. The names inside a custom
    encoder belong to the user, and are never translated.
    """
    names = path.split(".")
    owner: object = root
    for index, name in enumerate(names):
        if isinstance(owner, CustomEncoder):
            break
        for module_class, stored_names in STORED_NAMES.items():
            if isinstance(owner, module_class) and name in stored_names:
                names[index] = stored_names[name]
        owner = getattr(owner, name, None)
    return ".".join(names)
