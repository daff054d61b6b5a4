"""Each network and its call, as people run them: bf16, channels last, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from benchmarks.networks.layers import LossAlone, TriangleMultiplication, UNet3d, UnmaskedBert, image_decoder


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    trains: bool = False  # then a call is a forward and a backward pass


def _on_images(model: nn.Module, *shape: int) -> Workload:
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.randn(shape).contiguous(memory_format=layout)
    _as_if_trained(model, x[:16])
    return Workload(model.to(torch.bfloat16, memory_format=layout).eval(), (x.bfloat16(),))  # type: ignore[call-overload]


@torch.no_grad()
def _as_if_trained(model: nn.Module, x: torch.Tensor) -> None:
    """Many networks start with their residual branches scaled to nothing, where no wrong kernel would show. Others
    start so chaotic that bf16's own error would hide one."""
    for name, parameter in model.named_parameters():
        if parameter.squeeze().ndim == 1 and parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.1) if name.endswith("bias") else parameter.uniform_(0.1, 0.3)
    if norms := [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:
            norm.weight.uniform_(0.2, 0.6)
            norm.bias.normal_(0.3, 0.1)
            norm.train().momentum = 1.0
        model(x)


def _timm(name: str, batch: int = 128) -> Workload:
    return _on_images(import_module("timm").create_model(name), batch, 3, 224, 224)


def _pretrained(name: str, batch: int = 128) -> Workload:
    """One of timm's with its published weights, on crops of scikit-image's photographs."""
    model, data = import_module("timm").create_model(name, pretrained=True), import_module("skimage.data")
    photographs = [torch.tensor(getattr(data, each)()) for each in ("astronaut", "chelsea", "coffee", "rocket")]
    crop = import_module("torchvision.transforms").RandomCrop(224)
    x = torch.stack([crop(photographs[n % 4].movedim(-1, 0)) for n in range(batch)]) / 255
    mean, spread = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    x = ((x - mean) / spread).to(torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Workload(model.to(torch.bfloat16, memory_format=torch.channels_last).eval(), (x,))


def _torchvision(name: str, batch: int = 128) -> Workload:
    return _on_images(import_module("torchvision.models").get_model(name), batch, 3, 224, 224)


def _bert(length: int, batch: int) -> Workload:
    transformers = import_module("transformers")
    model = UnmaskedBert(transformers.BertModel(transformers.BertConfig(attn_implementation="sdpa")))
    return Workload(model.bfloat16().eval(), (torch.randint(1000, (batch, length)),))


def _whisper(batch: int = 16) -> Workload:
    whisper = import_module("transformers.models.whisper.modeling_whisper")
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    model = whisper.WhisperEncoder(whisper.WhisperConfig(**sizes, attn_implementation="sdpa"))
    return Workload(model.bfloat16().eval(), (torch.randn(batch, 80, 3000).bfloat16(),))


def _llama(layers: int) -> Any:
    """Llama 3.2 1B has 16 layers."""
    transformers = import_module("transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).bfloat16()


def _llama_decode(batch: int = 1) -> Workload:
    return _decoding(_llama(16), torch.randint(1000, (batch, 65)))


def _pretrained_decode(name: str, batch: int = 1) -> Workload:
    """A language model with its published weights, on a sentence."""
    transformers = import_module("transformers")
    text = "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote the weather in his"
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(name).encode(text)] * batch)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return _decoding(model.to(tokens.device, torch.bfloat16), tokens)


def _decoding(model: Any, tokens: torch.Tensor) -> Workload:
    """The last token, with the others in a static cache."""
    cache = import_module("transformers").StaticCache(config=model.config, max_cache_len=1024)
    with torch.no_grad():
        model.eval()(tokens[:, :-1], past_key_values=cache)
    return Workload(model, (tokens[:, -1:].clone(memory_format=torch.contiguous_format),), {"past_key_values": cache})


def _train_llama(batch: int = 4, masked: bool = False) -> Workload:
    """When it is compiled, transformers spells the causal mask out, and attention then can't skip the hidden half.
    It makes no mask for an attention function under a name of the user's own."""
    model = _llama(4)
    if not masked:
        attention = import_module("transformers").AttentionInterface
        attention.register("causal", attention()["sdpa"])
        model.set_attn_implementation("causal")
    return _training(Workload(LossAlone(model), (torch.randint(model.config.vocab_size, (batch, 2048)),)))


def _train_triangle(batch: int = 1) -> Workload:
    """It is a block inside a network, so its input needs a gradient too."""
    workload = _triangle(batch)
    workload.args[0].requires_grad_()
    return _training(workload)


def _training(workload: Workload) -> Workload:
    return Workload(workload.model.train(), workload.args, trains=True)


def _unet3d(batch: int = 2) -> Workload:
    return _on_images(UNet3d(), batch, 1, 128, 128, 128)


def _triangle(batch: int = 1) -> Workload:
    return Workload(TriangleMultiplication().bfloat16().eval(), (torch.randn(batch, 768, 768, 128).bfloat16(),))


WORKLOADS: dict[str, Callable[..., Workload]] = {
    **{name: partial(_timm, name) for name in ("efficientnet_b0", "resnet50", "convnext_tiny")},
    "swin_tiny": partial(_timm, "swin_tiny_patch4_window7_224"),
    "vae_decoder": lambda batch=4: _on_images(image_decoder(), batch, 4, 64, 64),
    "unet3d": _unet3d,
    "triangle": _triangle,
    "llama_decode": _llama_decode,
    "vit_base": partial(_timm, "vit_base_patch16_224", batch=64),
    "whisper_encoder": _whisper,
    "bert_32x256": partial(_bert, 256, batch=32),
    "bert_1x128": partial(_bert, 128, batch=1),
    "train_convnext": lambda batch=64: _training(_timm("convnext_tiny", batch)),
    "train_unet3d": lambda batch=2: _training(_unet3d(batch)),
    "train_triangle": _train_triangle,
    "train_llama": _train_llama,
    "train_llama_masked": partial(_train_llama, masked=True),
}
_LIBRARIES = {"timm": _timm, "torchvision": _torchvision, "pretrained": _pretrained, "decode": _pretrained_decode}


def maker_of(name: str) -> Callable[[], Workload]:
    """A name above, or a library below and its model, as in `timm/resnet18`. `@BATCH` sets the batch size."""
    network, _, batch = name.partition("@")
    library, _, model = network.partition("/")
    make = partial(_LIBRARIES[library], model) if model and library in _LIBRARIES else WORKLOADS.get(network)
    if make is None or not (batch.isdigit() or not batch):
        raise ValueError(f"there is no network {name}")
    return partial(make, batch=int(batch)) if batch else make
