"""Well-known architectures, small and with random weights. Each builder gives (model, loss_fn, batch)."""

from functools import partial

import timm
import torch
import transformers
from torch import nn
from torch.nn import functional as F

NO_DROPOUT = ("drop", "pdrop", "jitter", "mask_time_prob")
TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 0}
SPEECH = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def from_timm(name, size=32, **options):
    model = timm.create_model(name, num_classes=5, **options)
    for param in model.parameters():  # A block whose last scale starts at 0 would not be tested.
        if param.ndim == 1 and param.abs().max() < 1e-3:
            nn.init.normal_(param, std=0.2)
    return model, classify, {"x": torch.randn(4, 3, size, size), "y": torch.tensor([0, 4, 2, 1])}


def configured(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **options)
    for key, value in config.to_dict().items():
        if any(word in key for word in NO_DROPOUT) and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def language_model(kind, head="CausalLM", **options):
    model = getattr(transformers, f"AutoModelFor{head}").from_config(configured(kind, **options))
    ids, mask = torch.randint(3, 50, (2, 12)), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batch = {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    return model, lambda model, batch: model(**batch).loss, batch


def encoder(kind, shape, part=None, **options):
    model = transformers.AutoModel.from_config(configured(kind, **options))

    def loss_fn(model, batch):
        return (model(batch["x"]).last_hidden_state * batch["y"]).square().mean()

    return getattr(model, part) if part else model, loss_fn, {"x": torch.randn(shape), "y": torch.randn(32)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
            return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.SiLU())

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(32, 32, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([block(48, 16), block(24, 8)])
        self.head = nn.Conv2d(8, 5, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8, padding_idx=0), nn.Linear(24, 5)
        self.rnn = kind(8, 12, 2, batch_first=True, bidirectional=True, **options)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0]).mT


def unet():
    return UNet(), classify, {"x": torch.randn(2, 3, 16, 16), "y": torch.randint(5, (2, 16, 16))}


def lstm():
    return Tagger(), classify, {"x": torch.randint(9, (3, 20)), "y": torch.randint(5, (3, 20))}


SMALL_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
NAMED = {
    "ResNet": partial(from_timm, "resnet18", 64),
    "EfficientNet": partial(from_timm, "efficientnet_b0", 64),
    "ViT": partial(from_timm, "vit_tiny_patch16_224", **SMALL_VIT),
    "Swin": partial(
        from_timm, "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=16, depths=(2, 2),
        num_heads=(2, 4), drop_path_rate=0.0,
    ),
    "BERT": partial(language_model, "bert", "MaskedLM", **TEXT, intermediate_size=48),
    "GPT-2": partial(language_model, "gpt2", **TEXT),
    "Llama": partial(language_model, "llama", **DECODER),
    "Whisper's encoder": partial(
        encoder, "whisper", (2, 8, 40), "encoder", **SPEECH, decoder_layers=0, decoder_attention_heads=4,
        num_mel_bins=8, max_source_positions=20,
    ),
    "U-Net": unet,
    "LSTM": lstm,
}  # fmt: skip
FURTHER = {
    "ConvNeXt V2": partial(from_timm, "convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32)),
    "MobileNetV3": partial(from_timm, "mobilenetv3_small_050", 64),
    "RegNetY": partial(from_timm, "regnety_002", 64),
    "DenseNet": partial(from_timm, "densenet121", 64, growth_rate=8, block_config=(2, 2, 2, 2)),
    "NFNet": partial(from_timm, "test_nfnet", 64),
    "MLP-Mixer": partial(from_timm, "mixer_s32_224", 64, img_size=64),
    "PoolFormer": partial(from_timm, "poolformer_s12", 64),
    "BEiT": partial(from_timm, "beit_base_patch16_224", **SMALL_VIT),
    "EVA-02": partial(from_timm, "eva02_tiny_patch14_224", **SMALL_VIT),
    "PVTv2": partial(from_timm, "pvt_v2_b0", 64, depths=(1, 1, 1, 1)),
    "T5": partial(
        language_model, "t5", "Seq2SeqLM", vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2,
        num_heads=4, decoder_start_token_id=0,
    ),
    "BART": partial(
        language_model, "bart", "Seq2SeqLM", vocab_size=50, **SPEECH, decoder_layers=2,
        decoder_attention_heads=4, decoder_ffn_dim=48,
    ),
    "DeBERTa-v2": partial(
        language_model, "deberta-v2", "MaskedLM", **TEXT, intermediate_size=48, relative_attention=True,
        position_buckets=8, pos_att_type=["p2c", "c2p"],
    ),
    "ModernBERT": partial(language_model, "modernbert", "MaskedLM", **TEXT, pad_token_id=0),
    "Qwen3": partial(language_model, "qwen3", **DECODER, head_dim=8),
    "Gemma 2": partial(language_model, "gemma2", **DECODER, head_dim=8, sliding_window=4),
    "Mixtral": partial(language_model, "mixtral", **DECODER, num_local_experts=4),
    "Mamba": partial(language_model, "mamba", vocab_size=50, hidden_size=32, num_hidden_layers=2),
    "DINOv2": partial(encoder, "dinov2", (2, 3, 48, 48), **TEXT, image_size=32, patch_size=8),
    "wav2vec 2.0": partial(
        encoder, "wav2vec2", (2, 400), **TEXT, intermediate_size=48, conv_dim=(8, 8), conv_stride=(5, 2),
        conv_kernel=(10, 3), num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2,
    ),
}  # fmt: skip
