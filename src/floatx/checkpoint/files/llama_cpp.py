"""The names and numbers that mainline llama.cpp knows. The tests hold them to its source."""

VERSION = "llama-cpp-python 0.3.38"

TYPES = frozenset(range(44)) - {4, 5, 31, 32, 33, 36, 37, 38}
"""Of tensors. Those left out have been withdrawn."""
NAME_BYTES, RANK = 63, 4
"""The most that a tensor may have."""

LABELS = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K"},
    **{11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S"},
    **{17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS"},
    **{23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S"},
    **{29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0"},
    **{38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3"},
}
"""By `general.file_type`."""

_ARCHITECTURES = """
afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert bitnet bloom
chameleon chatglm clef clip clover_moe codeshell cogvlm cohere2 cohere2moe command-r dbrx deci
deepseek deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dflash domynedge dots1 dots3note
dream eagle3 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1 flint gemma
gemma-embedding gemma-embedding2 gemma2 gemma3 gemma3n gemma4 gemma4-assistant glm-dsa glm4 glm4moe
glm5-next gpt-oss gpt2 gptj gptneox granite granite_swa granitehybrid granitemoe graniteswitch grok
grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4 inkling2 inkling2_loop internlm2
jais jais2 jamba jina-bert-v2 jina-bert-v3 k2-horizon kimi-k3 kimi-k31 kimi-linear kokoro kolibri1
laguna lfm2 lfm2moe lfm3 limite llada llada-moe llama llama-embed llama4 maincoder maion-coder mamba
mamba2 maple mellum metis16 mimo2 minicpm minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4
mistral3 mistral4 modern-bert moshi mpt muse-glimmer muse-spark nanbeige nemotron nemotron_h
nemotron_h_moe neo-bert nomic-bert nomic-bert-moe olmo olmo2 olmoe openelm orion paddleocr
pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 plm pockettts qwen qwen2 qwen2moe qwen2vl qwen3
qwen35 qwen35moe qwen3moe qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact ricursive rnd1 rwkv6
rwkv6qwen2 rwkv7 seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm starcoder starcoder2
step35 t5 t5encoder talkie tiny-voca vllm-decision2 wavtokenizer-dec xing4_0 xverse zaya1 zonos3
"""
_TOKENIZERS = """
bert gemma4 gpt2 hybriddna llama no_vocab none plamo2 plamo3 rwkv t5 test whitespace
"""
_PRE_TOKENIZERS = """
a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell cohere2moe command-r dbrx
deepseek-coder deepseek-llm deepseek-r1-qwen deepseek-v3 default domyn-edge domyn-small exaone
exaone-moe exaone4 f2llmv2 falcon falcon-h1 falcon3 flint gemma4 gigachat glm4 glm5 gpt-2 gpt-4o
gpt3-finnish granite-docling granite-embed-multi-311m granite-embed-multi-97m grok-2 hunyuan
hunyuan-dense hy_v4 inkling2 jais jais-2 jina-de jina-es jina-v1-en jina-v2-code jina-v2-de
jina-v2-es jina-v5-nano joyai-llm k2-horizon kanana2 kimi-k2 kormo laguna lfm2 llada-moe llama-bpe
llama-v3 llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minicpm5 minimax-m2 mmbert
modern-bert mpt nemotron-3.5-embed olmo phi-2 pixtral poro-chat qwen2 qwen35 refact roberta-bpe
sarvam-moe seed-coder smaug-bpe smollm solar-open soprano spark2_5 stablelm2 starcoder superbpe
talkie tekken tekken-num3 tiny_aya trillion ufakzeka viking whitespace youtu zonos3
"""
ARCHITECTURES, TOKENIZERS, PRE_TOKENIZERS = (
    frozenset(words.split()) for words in (_ARCHITECTURES, _TOKENIZERS, _PRE_TOKENIZERS)
)
