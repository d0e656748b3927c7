"""A language model that listens (SALMONN). docs/speech.md describes each key.

python main.py --config=configs/speech.py                                  generated sounds, no download
python main.py --config=configs/speech.py:small --config.data.root=PATH    real data on a laptop's CPU
python main.py --config=configs/speech.py:full --config.data.root=PATH     SALMONN and its solver, for GPUs
"""

from ml_collections import ConfigDict

from pipeline.configs.base import choose_preset
from pipeline.configs.base import get_config as base_config


def get_config(preset: str = "demo") -> ConfigDict:
    return choose_preset("configs/speech.py", preset, demo=_demo, small=_small, full=_full)


def _full() -> ConfigDict:
    config = base_config()
    config.task = "speech"
    config.precision = "fp16"
    config.weight_keys = ("data.min_seconds",)

    data = config.data
    data.demo_size = 0  # Generated when there is no root.
    data.text_field = ""  # The column or field that holds the answer, if it has an unusual name.
    data.train_prompts = ""  # A file, or "none". By default, one in the root such as train_prompt.json.
    data.test_prompts = ""
    data.template = "USER: {}\nASSISTANT:"
    data.min_seconds = 30.0  # Shorter clips are filled with silence.
    data.max_seconds = 30.0
    data.max_answer_tokens = 300
    data.buckets = 4  # Batch shapes, each of which is compiled once.
    data.batch_size = 8  # The reference has 8 for each GPU.
    data.cache_gb = 1400.0  # LibriSpeech's 960 hours, at 30 seconds a clip.
    data.num_workers = 4

    model = config.model
    model.whisper = "openai/whisper-large-v2"  # Each is a hub name, a folder, or "tiny-random".
    # A second encoder: BEATs' file, a hub name such as facebook/wav2vec2-base-960h, or "" for none.
    model.audio_encoder = "BEATs_iter3_plus_AS2M_finetuned_on_AS2M_cpt2.pt"
    model.llm = "lmsys/vicuna-13b-v1.1"
    model.llm_dtype = "float16"
    model.window_seconds = 0.333333
    model.stride_seconds = 0.333333
    model.queries = 1
    model.qformer_dim = 768
    model.qformer_ffn_dim = 3072
    model.qformer_heads = 12
    model.qformer_layers = 2
    model.lora_rank = 8
    model.lora_alpha = 32.0
    model.lora_targets = ()  # By default, the query and value projections.
    model.dropout = 0.1  # In the Q-Former and in LoRA.
    model.freeze_whisper = True
    model.freeze_audio_encoder = True
    model.freeze_qformer = False
    model.freeze_projection = False
    model.freeze_llm = True
    model.activation_checkpointing = False
    model.drafts = ()  # What may offer the language model a first answer: ctc, classifier and transcript.
    model.ctc_steps = 1000  # Updates of the CTC head, before the first step.
    model.language = ""  # Of Whisper's own transcripts, such as "en". By default it is detected in each clip.

    config.train.update(epochs=30.0, epoch_steps=3000)
    config.optim.update(lr=3e-5, weight_decay=0.05, decay_vectors=False)
    config.optim.update(schedule="cosine", warmup_steps=3000, warmup_start=1 / 30, floor=1 / 3)
    config.monitor.update(metric="token_accuracy", mode="max")
    config.monitor.decode = False  # Whether validation during training decodes, for wer and exact.
    config.monitor.whisper_alone = True  # Whether the final scores of recognition show Whisper's own.

    predict = config.predict
    predict.task = ""  # In --mode=predict, a task of the prompt files, or else a free prompt.
    predict.prompt = ""
    predict.piece_seconds = 30.0  # A recording past data.max_seconds is transcribed in pieces. 0 cuts it.
    predict.max_new_tokens = 200
    predict.min_new_tokens = 0
    predict.beams = 4
    predict.sample = False
    predict.temperature = 1.0
    predict.top_p = 1.0
    predict.repetition_penalty = 1.0
    predict.length_penalty = 1.0

    config.tune.update(epochs=4, epoch_examples=400)
    config.tune.spaces.optimizer = (
        ("optim.lr", "log_uniform", 1e-5, 1e-2),
        ("optim.weight_decay", "log_uniform", 1e-3, 1e-1),
    )
    config.tune.spaces.adapter = (
        ("model.lora_rank", "choice", (4, 8, 16, 32)),
        ("model.qformer_layers", "choice", (1, 2, 3)),
        ("model.dropout", "uniform", 0.0, 0.3),
    )
    return config


def _scaled_down() -> ConfigDict:
    """SALMONN with small parts."""
    config = _full()
    config.precision = "fp32"
    config.weight_keys = ()
    config.data.update(min_seconds=1.0, num_workers=0, eval_batch_size=16, cache_gb=20.0)
    config.model.update(whisper="openai/whisper-tiny", llm="HuggingFaceTB/SmolLM2-135M-Instruct")
    config.model.update(audio_encoder="", llm_dtype="float32")
    config.model.update(qformer_dim=256, qformer_ffn_dim=512, qformer_heads=4)
    config.train.update(epochs=2.0, epoch_steps=None, log_every=25)
    config.optim.update(lr=1e-3, clip_norm=1.0, warmup_steps=15, warmup_start=0.05, floor=0.0)
    config.optim.groups = (("llm", 0.5, 1.0),)
    config.predict.update(beams=1, min_new_tokens=1)
    return config


def _small() -> ConfigDict:
    config = _scaled_down()
    config.weight_keys = ("model.drafts",)
    config.model.update(drafts=("ctc", "classifier", "transcript"), language="en")
    # Given a draft, the language model has little to learn, however much data there is.
    config.data.batch_size = 4
    config.train.update(epochs=1.0, epoch_steps=120, log_every=20)
    config.predict.piece_seconds = 15.0
    return config


def _demo() -> ConfigDict:
    config = _scaled_down()
    config.data.update(demo_size=800, batch_size=16, eval_batch_size=50, buckets=1)
    config.model.update(whisper="tiny-random", llm="tiny-random")
    config.model.update(qformer_dim=32, qformer_ffn_dim=64, qformer_heads=2, qformer_layers=1, dropout=0.0)
    config.model.lora_rank = 16
    config.train.update(epochs=7.0, eval_every_epochs=2.0, log_every=50)
    config.optim.update(lr=5e-3, groups=())
    config.monitor.decode = True
    config.predict.max_new_tokens = 8
    return config
