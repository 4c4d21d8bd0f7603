"""The names that llama.cpp knows, as of llama-cpp-python 0.3.38, to tell a gap in vlmconv from one in llama.cpp."""

_ARCHITECTURES = """
    AudioFlamingo3ForConditionalGeneration BailingMoeV3VLForConditionalGeneration ClefModel CogVLMForCausalLM
    Cohere2VisionForConditionalGeneration D1OmniModel DeepseekOCR2ForCausalLM DeepseekOCRForCausalLM
    DeepseekV41ForCausalLM DeepseekV4ForCausalLM Dots3NoteForCausalLM Dots3NoteForConditionalGeneration
    DotsOCRForCausalLM EmbeddingGemma2Model Exaone4_5_ForConditionalGeneration Gemma3ForConditionalGeneration
    Gemma3nForConditionalGeneration Gemma4ForConditionalGeneration Gemma4UnifiedForConditionalGeneration
    Glm4vForConditionalGeneration Glm4vMoeForConditionalGeneration Glm5NextForConditionalGeneration
    Glm5vForConditionalGeneration GlmOcrForConditionalGeneration GlmasrModel
    Granite4VisionForConditionalGeneration GraniteSpeechForConditionalGeneration
    GraniteSpeechPlusForConditionalGeneration H2OLightningModel HiggsAudio3Model
    HunYuanVLForConditionalGeneration Idefics3ForConditionalGeneration Inkling2ForConditionalGeneration
    Inkling2LoopForConditionalGeneration InternVisionModel JanusForConditionalGeneration
    KimiK25ForConditionalGeneration KimiK31ForConditionalGeneration KimiVLForConditionalGeneration
    Lfm2AudioForConditionalGeneration Lfm2VlForConditionalGeneration Lfm3AudioForConditionalGeneration
    Lfm3OmniForConditionalGeneration Lfm3VlForConditionalGeneration LightOnOCRForConditionalGeneration
    Llama4ForConditionalGeneration LlavaForConditionalGeneration LlavaOnevision2ForConditionalGeneration
    MERaLiON2ForConditionalGeneration MiMoV2ForCausalLM MiniCPMOCRForSequenceClassification
    MiniCPMOcrForConditionalGeneration MiniCPMV4_6ForConditionalGeneration MiniCPMV4_7ForConditionalGeneration
    MiniMaxM3SparseForConditionalGeneration Mistral3ForConditionalGeneration Mistral3Model
    MuseGlimmerForConditionalGeneration MuseSparkForConditionalGeneration NEOVisionModel
    Nemotron3_5TranscribeForConditionalGeneration NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 OpenJevModel
    PaddleOCRVisionModel Phi4ForCausalLMV PplxDeciderModel Qwen2AudioForConditionalGeneration
    Qwen2VLForConditionalGeneration Qwen2VLModel Qwen2_5OmniModel Qwen2_5_VLForConditionalGeneration
    Qwen3ASRForConditionalGeneration Qwen3OmniMoeForConditionalGeneration Qwen3VLForConditionalGeneration
    Qwen3VLMoeForConditionalGeneration Qwen3_5ForConditionalGeneration Qwen3_5MoeForConditionalGeneration
    Qwen4ExpForConditionalGeneration RADIOModel Sarashina2VisionForCausalLM SmolVLMForConditionalGeneration
    Step3p7ForConditionalGeneration StepVLForConditionalGeneration UltravoxModel UnlimitedOCRForCausalLM
    VibeVoiceAsrForConditionalGeneration VllmD3Model VoxtralForConditionalGeneration
    VoxtralRealtimeForConditionalGeneration YoutuVLForConditionalGeneration
"""
_GENERATORS = """
    ChatterboxModel FishOmniModel KokoroModel MiniMaxMusic3ForConditionalGeneration MoshiModel PocketTTSModel
    Qwen3TTSForConditionalGeneration SopranoModel TinyVocaModel VoxCPM2Model YuE2ForCausalLM Zonos3Model
    fish_qwen3_omni
"""
_PROJECTOR_TYPES = """
    adapter chatterbox chatterbox_spkenc cogvlm cohere2v d1omni_a d1omni_v deepseek41v deepseek4v deepseekocr
    deepseekocr2 dots3note_a dots3note_v dots_ocr drama3_gen exaone4_5 fish_s2_gen fish_s2_spkenc gemma3
    gemma3na gemma3nv gemma4a gemma4ua gemma4uv gemma4v glm4v glm5v glma granite4_vision granite_speech
    higgs_audio hunyuanvl idefics3 inkling2v internvl janus_pro kimik25 kimik31 kimivl kokoro ldp ldpv2 lfm2
    lfm2a lfm3a lfm3a_gen lfm3vl lightonocr ling3vl llama4 magevl meralion mimo_audio mimovl minicpm_ocr_1_0
    minicpmv4_6 minicpmv4_7 minimax_m3 minimax_music3_gen mlp moshi moshi_gen muse-glimmer muse-spark-audio
    musicflamingo nemotron_omni nemotron_transcribe nemotron_v2_vl paddleocr parakeet phi4 pixtral pockettts_gen
    pockettts_spkenc qwen2.5o qwen2.5vl_merger qwen2a qwen2vl_merger qwen3a qwen3tts_gen qwen3tts_spkenc
    qwen3vl_merger resampler sensenova_u1 soprano step3vl tiny_voca ultravox vibevoice_asr voxcpm2_gen
    voxcpm2_spkenc voxtral voxtral_rt yasa2 youtuvl yue2_gen zonos3_gen zonos3_spkenc
"""

#: The models that take images or audio, and that its converter turns into an mmproj.
ARCHITECTURES = frozenset(_ARCHITECTURES.split())
#: Those that make speech or music, whose mmproj holds a decoder. One of the names is a model type.
GENERATORS = frozenset(_GENERATORS.split())
#: What its runtime loads.
PROJECTOR_TYPES = frozenset(_PROJECTOR_TYPES.split())
