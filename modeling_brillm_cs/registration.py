"""Makes the Auto classes know BriLLM-CS."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .configuration_brillm_cs import BrillmCsConfig
from .modeling_brillm_cs import BrillmCsForCausalLM

AutoConfig.register(BrillmCsConfig.model_type, BrillmCsConfig)
AutoModel.register(BrillmCsConfig, BrillmCsForCausalLM)
AutoModelForCausalLM.register(BrillmCsConfig, BrillmCsForCausalLM)
