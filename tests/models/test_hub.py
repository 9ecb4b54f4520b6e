"""Downloads and the cache, against a hub on the loopback interface."""

import hashlib
import inspect
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import open_clip
import pytest
import timm
import torch
import transformers
from huggingface_hub import constants

import fmc_utils as fmc
from fmc_utils.models.hub import PINNED_REVISIONS, Repository
from fmc_utils.models.loading import ModelError, load_clip_tokenizer

MAIN_COMMIT = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves /owner/name/resolve/revision/path from `server.root`/owner/name/path."""

    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        if len(self.server.requests) in self.server.failing_requests:
            self.send_error(self.server.failure_status)
            return
        owner, name, _, revision, filename = self.path[1:].split("/", 4)
        path = self.server.root / owner / name / filename
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if path.is_file() else 404)
        if not path.is_file() and self.server.sends_error_codes:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", self.server.commit if revision == "main" else revision)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub, and an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.root = tmp_path / "hub"
    server.commit = MAIN_COMMIT
    server.requests = []
    server.sends_error_codes = True
    server.failing_requests = ()
    server.failure_status = 403  # one that the hub's client doesn't retry
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("fmc_utils.models.hub.RETRY_DELAYS", (0, 0))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    load_clip_tokenizer.cache_clear()


@pytest.fixture
def publish(hub, tiny_models, make_tiny_pipeline):
    """Return a function that puts a kind of model on the hub, and returns its loader."""
    directory = hub.root / "owner/model"

    def publish_model(kind):
        match kind:
            case "timm name":
                tiny_models.save_timm(hub.root / "timm/test_resnet.r160_in1k")
                return lambda: fmc.load_features("test_resnet.r160_in1k")
            case "timm hf-hub":
                tiny_models.save_timm(directory)
                return lambda: fmc.load_classifier("hf-hub:owner/model")
            case "transformers shards":
                tiny_models.save_transformers(directory, max_shard_size="3KB")
                return lambda: fmc.load_classifier("owner/model")
            case "clip":
                tiny_models.save_clip(directory)
                return lambda: fmc.load_clip("hf-hub:owner/model")
            case "clip with transformers text":
                text_directory = tiny_models.save_text_encoder(hub.root / "owner/text")
                text_config = {
                    "hf_model_name": str(text_directory),
                    "hf_tokenizer_name": "owner/text",
                    "hf_model_pretrained": False,
                }
                tiny_models.save_clip(directory, text_config=text_config)
                config_path = directory / "open_clip_config.json"
                document = json.loads(config_path.read_text())
                document["model_cfg"]["text_cfg"]["hf_model_name"] = "owner/text"
                config_path.write_text(json.dumps(document))
                return lambda: fmc.ZeroShot(fmc.load_clip("hf-hub:owner/model"), ["cat", "cup"])
            case "sam without processor":
                tiny_models.save_sam(directory)
                return lambda: fmc.load_sam("owner/model")
            case "latent diffusion":
                make_tiny_pipeline(True, "epsilon").save_pretrained(directory)
                return lambda: fmc.load_diffusion("owner/model")

    return publish_model


@pytest.mark.parametrize(
    "kind",
    [
        "timm name",
        "timm hf-hub",
        "transformers shards",
        "clip",
        "clip with transformers text",
        "sam without processor",
        "latent diffusion",
    ],
)
def test_cached_model_loads_without_requests(hub, publish, kind):
    load = publish(kind)
    expected = load().state_dict()
    assert hub.requests
    hub.requests.clear()
    load_clip_tokenizer.cache_clear()
    torch.testing.assert_close(load().state_dict(), expected, atol=0, rtol=0)
    assert hub.requests == []


def test_downloaded_tokenizer_has_its_vocabulary(publish):
    publish("clip with transformers text")()
    assert load_clip_tokenizer("hf-hub:owner/model")(["cup cat"])[0, :4].tolist() == [2, 6, 5, 3]


@pytest.mark.parametrize("request_number", [1, 2, 3, 4])
def test_one_failed_request_is_retried(hub, publish, request_number):
    hub.failing_requests = [request_number]
    publish("timm hf-hub")()
    assert len(hub.requests) > 4


def test_persistent_failure_stops_after_three_attempts(hub, publish):
    hub.failing_requests = range(100)
    with pytest.raises(ModelError, match="owner/model"):
        publish("timm hf-hub")()
    assert len(hub.requests) == 3


@pytest.mark.parametrize("sends_error_codes", [True, False])
def test_missing_file_is_not_retried(hub, sends_error_codes):
    hub.sends_error_codes = sends_error_codes
    with pytest.raises(ModelError, match=r"owner/absent has no file config\.json"):
        fmc.load_classifier("owner/absent")
    assert len(hub.requests) == 1


def test_partial_download_resumes_at_the_same_commit(hub, publish):
    load = publish("timm hf-hub")
    huggingface_hub.hf_hub_download("owner/model", "config.json")
    hub.commit = "b" * 40
    hub.requests.clear()
    load()
    weights_path = f"/owner/model/resolve/{MAIN_COMMIT}/model.safetensors"
    assert {path for _, path in hub.requests} == {weights_path}


def test_pinned_revision_wins_over_a_cached_main_branch(hub, tiny_models):
    name = "facebook/dinov2-small"
    tiny_models.save_timm(hub.root / name)
    huggingface_hub.hf_hub_download(name, "model.safetensors")
    path = Repository.on_hub(name).fetch_file("model.safetensors")
    assert path.parent.name == PINNED_REVISIONS[name]


def test_sam_cached_by_another_client_loads_without_requests(hub, tiny_models):
    name = "facebook/sam-vit-base"
    hub.commit = PINNED_REVISIONS[name]
    tiny_models.save_sam(hub.root / name, transformers.SamImageProcessor())
    for filename in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(name, filename)
    hub.requests.clear()
    fmc.load_sam()
    assert hub.requests == []


def test_clip_tag_sets_activation_and_preprocessing(hub, tiny_models, monkeypatch):
    directory = tiny_models.save_clip(hub.root / "owner/model")
    config = open_clip.get_model_config(f"local-dir:{directory}")
    tag = {"hf_hub": "owner/model/", "quick_gelu": True, "mean": (0.25,) * 3}
    tag["resize_mode"] = "squash"
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", {"tag": tag})
    clip = fmc.load_clip("tiny", "tag")
    assert "QuickGELU" in {type(module).__name__ for module in clip.modules()}
    assert clip.visual.mean.flatten().tolist() == [0.25] * 3
    assert clip.visual.resize.mode == "squash"


def test_default_models_are_pinned():
    def get_default_name(load):
        return inspect.signature(load).parameters["name"].default

    clip_config = open_clip.get_pretrained_cfg(get_default_name(fmc.load_clip), "openai")
    names = {
        timm.models.get_pretrained_cfg(get_default_name(fmc.load_classifier)).hf_hub_id,
        clip_config["hf_hub"].rstrip("/"),
        get_default_name(fmc.load_sam),
        get_default_name(fmc.load_diffusion),
        "facebook/dinov2-small",
        "facebook/dinov2-base",
    }
    assert names <= PINNED_REVISIONS.keys()
