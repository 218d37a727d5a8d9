"""Families of decoders as tiny random models, each with what is particular to it and a published chat template."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from pic_compressor import PicCompressorConfig, PicCompressorModel

from . import tiny

SIZES = {  # each is given to the configs that have it
    **dict(vocab_size=328, hidden_size=32, intermediate_size=48, num_hidden_layers=3, max_position_embeddings=512),
    **dict(num_attention_heads=4, num_key_value_heads=2, head_dim=8, initializer_range=0.2),
    **dict(bos_token_id=1, eos_token_id=2, pad_token_id=0, n_embd=32, n_head=4, n_layer=3, n_positions=512),
    **dict(moe_intermediate_size=16, shared_expert_intermediate_size=16, intermediate_size_mlp=48),
    **dict(num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1),
    **dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8),
    **dict(vocab_size_per_layer_input=328, hidden_size_per_layer_input=8),
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
MIXED = dict(sliding_window=12, layer_types=[SLIDING, FULL, SLIDING])
HYBRID = dict(layer_types=[LINEAR, FULL, LINEAR])
MAMBA = dict(mamba_n_heads=8, mamba_d_head=8, mamba_d_state=4, mamba_chunk_size=16)
LONGROPE = dict(rope_type="longrope", short_factor=[1.0, 1.5], long_factor=[3.0, 9.0], partial_rotary_factor=0.5)
CAPS = dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0, query_pre_attn_scalar=5)
LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=6, head_dim=4)
SECTIONS = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
FAMILIES = {
    "llama": ("llama3_2", {}),
    "qwen2": ("qwen2_5", dict(use_sliding_window=True, **MIXED)),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3", {}),
    "qwen3_5_text": ("qwen3_5_think", HYBRID | dict(head_dim=16)),
    "qwen3_next": ("qwen3_instruct_2507", HYBRID | dict(head_dim=16)),
    "qwen4_text": ("qwen3_8", HYBRID | dict(head_dim=16, indexer_budget=400, indexer_n_heads=2, indexer_head_dim=16)),
    "mistral": ("mistral_7b_v0_3", dict(sliding_window=500)),
    "mixtral": ("mistral", {}),
    "ministral3": ("mistral_medium_3_5", {}),
    "gemma2": ("gemma", CAPS | MIXED),
    "gemma3_text": ("gemma3", dict(query_pre_attn_scalar=5, **MIXED)),
    "gemma4_text": (
        "gemma4",
        dict(num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, sliding_window=12, num_kv_shared_layers=2)
        | dict(global_head_dim=16, final_logit_softcapping=3.0),
    ),
    "gpt_oss": ("gptoss", MIXED | dict(max_position_embeddings=131072)),
    "llama4_text": ("llama3_2", dict(attention_chunk_size=12, no_rope_layers=[1, 0, 1], floor_scale=16)),
    "phi3": ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=400, head_dim=8)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0, 1], max_position_embeddings=1024)),
    "olmo3": ("olmo3_instruct", MIXED),
    "granite": ("smollm2", dict(embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5)),
    "granitemoehybrid": ("smollm2", HYBRID | MAMBA | dict(shared_intermediate_size=16)),
    "falcon_h1": ("smollm2", MAMBA | dict(mamba_d_ssm=64)),
    "glm4": ("glm4moe", {}),
    "cohere2": ("cohere2", MIXED | dict(max_position_embeddings=4096)),
    "lfm2": ("lfm2", dict(layer_types=["conv", FULL, "conv"])),
    "deepseek_v3": ("deepseekv3", LATENT | dict(num_key_value_heads=4, first_k_dense_replace=1)),
    "gpt2": (None, {}),
}
TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16)
MULTIMODAL = {  # the template, the text model with its settings, and the vision tower's
    "gemma3": ("gemma3", "gemma3_text", FAMILIES["gemma3_text"][1], TOWER | dict(patch_size=1)),
    "mistral3": (
        "mistral_medium_3_5",
        "mistral",
        dict(max_position_embeddings=4096),
        TOWER | dict(patch_size=4, model_type="pixtral"),
    ),
    "qwen3_vl": (
        "qwen3_vl",
        "qwen3_vl_text",
        dict(rope_parameters=SECTIONS),
        dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32),
    ),
}


def make_config(family, **settings):
    fields = AutoConfig.for_model(family).to_dict()
    return AutoConfig.for_model(family, **{name: size for name, size in SIZES.items() if name in fields} | settings)


def make_decoder(family, **settings):
    """In eager attention, as SDPA leaves Gemma 2's cap out."""
    torch.manual_seed(0)
    if family in MULTIMODAL:
        _, text, particular, tower = MULTIMODAL[family]
        config = AutoConfig.for_model(
            family, text_config=make_config(text, **particular).to_dict(), vision_config=tower
        )
        decoder = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    else:
        config = make_config(family, **FAMILIES.get(family, (None, {}))[1] | settings)
        decoder = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return tiny.vary_constants(decoder)


@cache
def tokenizer_for(family):
    template = (FAMILIES | MULTIMODAL).get(family, ["smollm2"])[0]
    return tiny.tokenizer_with(template) if template else tiny.make_tokenizer(template=None)


def make(family, **settings):
    return PicCompressorModel(PicCompressorConfig(**settings), make_decoder(family), tokenizer_for(family))


def plain_logits(model, *texts):
    """The stock decoder's, for the last text."""
    ids = model.layout.sink + [token for text in texts for token in model.layout.ids(text)]
    return model.decoder(torch.tensor([ids])).logits[0, -len(model.layout.ids(texts[-1])) :]
