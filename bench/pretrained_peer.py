"""Runs models in timm or transformers, for bench/pretrained.py and tests/backbones/record.py. It imports no flowlayers.

python bench/pretrained_peer.py published NAME OUT [SIZE]    a model by its Hugging Face name
python bench/pretrained_peer.py architectures OUT            timm's architectures, with random weights
"""

import copy
import sys
from pathlib import Path

import timm
import torch
from safetensors.numpy import load_file, save_file

torch.set_num_threads(1)


def timm_outputs(model, image):
    maps = model.forward_features(image)
    outputs = {"features": model.forward_head(maps, pre_logits=True)}
    return outputs | ({"scores": model.forward_head(maps)} if model.num_classes else {})


def dinov2_outputs(model, image):
    if not hasattr(model, "classifier"):
        return {"features": model(image).pooler_output}
    seen = []
    hook = model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    scores = model(image).logits
    hook.remove()
    return {"features": seen[0], "scores": scores}


def dinov2_gradients(model):
    """Returns the gradients under flowlayers' names, which are the files' but for the stacked attention weights."""
    found = {
        name.removeprefix(f"{model.config.model_type}."): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    stacked = {"attention.attention.qkv": [f"attention.{part}_proj" for part in "qkv"]}
    stacked |= {"attention.output.dense": ["attention.o_proj"], "mlp.weights_out": ["mlp.down_proj"]}
    stacked |= {"mlp.weights_in": ["mlp.gate_proj", "mlp.up_proj"]}
    for ours, theirs in stacked.items():
        for name in [name for name in found if theirs[0] in name]:
            found[name.replace(theirs[0], ours)] = torch.cat([found.pop(name.replace(theirs[0], x)) for x in theirs])
    return found


def measure(model, image, dtype=torch.float64):
    """Returns the image, the outputs, a random gradient for each, and the gradients that follow."""
    model, image = model.to(dtype).eval(), image.to(dtype, copy=True).requires_grad_()
    is_timm, positions = hasattr(model, "pretrained_cfg"), []
    if not is_timm:
        # transformers resamples the positions in each pass, and flowlayers once, so the gradient is the result's.
        embeddings = model.base_model.embeddings
        resample = embeddings.interpolate_pos_encoding

        def resampled(*arguments):
            positions.append(resample(*arguments).detach().requires_grad_())
            return positions[0]

        embeddings.interpolate_pos_encoding = resampled
    outputs = (timm_outputs if is_timm else dinov2_outputs)(model, image)
    generator = torch.Generator().manual_seed(1)
    seeds = {name: torch.randn(values.shape, generator=generator).to(dtype) for name, values in outputs.items()}
    sum((outputs[name] * seed).sum() for name, seed in seeds.items()).backward()
    if is_timm:
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    else:
        gradients = dinov2_gradients(model) | {"embeddings.position_embeddings": positions[0].grad}
    parts = {"input": {"image": image}, "output": outputs, "seed": seeds, "gradient": gradients | {"image": image.grad}}
    return {
        f"{part}:{name}": x.detach().float().contiguous().numpy() for part in parts for name, x in parts[part].items()
    }


def randomize(model, image):
    """Gives every tensor values that matter, and each BatchNorm statistics near those of `image`."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "token" in name or "pos" in name:
                parameter.normal_(0, 0.3)
            elif parameter.ndim == 1:
                parameter.uniform_(0.2, 0.8)
            else:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
        for norm in norms:
            norm.momentum = 1
        if norms:
            model.train()(image)
        for norm in norms:
            norm.running_var.add_(0.1)


def follow_kinks(model, values):
    """Makes each ReLU and the max pooling of a ResNet decide as `values`, flowlayers' outputs of the ReLUs, did."""
    pending, changed = (torch.tensor(values[str(number)]) for number in range(len(values))), []

    def rectify(module, inputs, output):
        passes = next(pending) > 0
        changed.extend(inputs[0].detach()[passes != (output > 0)].abs().tolist())
        return inputs[0] * passes

    def pool(module, inputs, output):
        _, places = torch.nn.functional.max_pool2d(torch.tensor(values["0"]), 3, 2, 1, return_indices=True)
        return inputs[0].flatten(2).gather(2, places.flatten(2)).reshape(output.shape)

    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = False
            module.register_forward_hook(rectify)
    model.maxpool.register_forward_hook(pool)
    return changed


def published(name, out, size=None):
    if name.startswith("timm/"):
        resized = {"img_size": int(size)} if size and "vit" in name else {}
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, **resized)
        size = size or model.pretrained_cfg["input_size"][1]
    else:
        import transformers

        model, size = transformers.AutoModel.from_pretrained(name), size or 224
    image = torch.randn(2, 3, int(size), int(size))
    if (kinks := Path(out, "kinks.safetensors")).exists():
        changed = follow_kinks(model, load_file(kinks))
        save_file(measure(model, image), Path(out, "peer.safetensors"))
        print(f"{len(changed)} ReLU inputs fell on the other side of 0, all within {max(changed, default=0):.0e} of it")
        return
    single = measure(copy.deepcopy(model), image, torch.float32)
    single = {f"float32 {key}": values for key, values in single.items() if key.startswith("gradient:")}
    save_file(measure(model, image) | single, Path(out, "peer.safetensors"))


def architectures(out):
    """Prints timm's architectures. Then, for each that it reads, saves a random model and its outputs, and says so."""
    print(*timm.list_models(), flush=True)
    size = (70, 57)  # One side is odd and one even, which tells kinds of padding apart.
    for name in map(str.strip, sys.stdin):
        # Fewer blocks save time and memory, and leave all that the architecture's name decides.
        smaller = {"patch": {"img_size": size, "depth": 2}, "convnext": {"depths": (1, 1, 2, 1)}}
        smaller |= {"resne": {"layers": (2, 1, 1, 1)}}
        arguments = next((found for word, found in smaller.items() if word in name), {})
        model, image = timm.create_model(name, num_classes=7, **arguments), torch.randn(2, 3, *size)
        randomize(model, torch.randn(2, 3, *size))
        timm.models.save_for_hf(model, out, safe_serialization=True)
        with torch.no_grad():
            found = {"image": image, **timm_outputs(model.eval(), image)}
        save_file({key: values.contiguous().numpy() for key, values in found.items()}, Path(out, "peer.safetensors"))
        print(name, flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"published": published, "architectures": architectures}[sys.argv[1]](*sys.argv[2:])
