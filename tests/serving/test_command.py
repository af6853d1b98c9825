import socket
import ssl
import subprocess

import httpx
import psutil
import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec

from scope_flwr.deploy import certificates
from scope_flwr.errors import ScopeError
from scope_flwr.serving.limits import Limits
from scope_flwr.serving.server import serve
from tests.helpers import COMMAND, ROOT
from tests.serving.helpers import TOKEN, images


def test_an_unsafe_or_impossible_start_is_refused_before_the_model_is_loaded(tmp_path):
    (junk := tmp_path / "junk.pem").write_text("junk")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            ({"host": "0.0.0.0"}, "needs a token and TLS"),
            ({"host": "", "token": TOKEN}, "needs a token and TLS"),
            ({"host": "::", "certificate": junk}, "needs a token and TLS"),
            ({"token": ""}, "at least 16"),
            ({"key": junk}, "needs --certificate"),
            ({"certificate": junk}, "must be a certificate"),
            ({"port": taken.getsockname()[1]}, "Choose another --port"),
        ]:
            with pytest.raises(ScopeError, match=words):
                serve(tmp_path / "no model", **options)
    with pytest.raises(ScopeError, match="limit on images"):
        Limits(images=0)


@pytest.mark.slow
def test_the_compose_services_command_serves_over_tls_and_logs_no_request(untouched_site, tmp_path):
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    authority = certificates.authority_certificate(authority_key)
    issued = certificates.server_certificate(key, authority_key, "localhost")
    (tmp_path / "certificate.pem").write_bytes(certificates.certificate_pem(issued))
    (tmp_path / "key.pem").write_bytes(certificates.key_pem(key))
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    service = yaml.safe_load((ROOT / "docker/compose.serve.yaml").read_text())["services"]["serve"]
    words = [str(untouched_site) if word == "/site" else word for word in service["command"]]
    words = [w.replace("=/keys", f"={tmp_path}").replace("0.0.0.0", "127.0.0.1") for w in words]
    trust = ssl.create_default_context(cadata=certificates.certificate_pem(authority).decode())

    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *words, "--port=0"], **output) as process:
        try:
            address = process.stdout.readline().removeprefix("Ready at ").strip()
            with httpx.Client(base_url=address, verify=trust, trust_env=False, timeout=60) as web:
                assert web.post("/predict", content=images(1)[0]).status_code == 401
                web.headers["Authorization"] = f"Bearer {TOKEN}"
                assert web.post("/predict?name=Secret", content=images(1)[0]).status_code == 200
                assert web.post("/predict?name=Secret", content=b"junk").status_code == 422
            check = service["healthcheck"]["test"][-1].replace("https://127.0.0.1:8000", address)
            subprocess.run([COMMAND[0], "-c", check], check=True)
            if psutil.LINUX:
                loaded = [one.path for one in psutil.Process(process.pid).memory_maps()]
                assert not [path for path in loaded if "/ray/" in path or "/grpc/" in path]
        finally:
            process.terminate()
        printed = process.stdout.read()
    assert "Secret" not in printed and "Traceback" not in printed
