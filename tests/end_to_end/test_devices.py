import json
import subprocess

from programs import LOCAL, ROOT, documented_request, health, run, serve

SIMULATED = "sparch-server-simulated"


def test_without_a_gpu_auto_takes_the_cpu_and_cuda_says_why(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    built_with_cuda = "no CUDA" not in run("sparch-server", "--version").stdout
    reason = "NVIDIA driver" if built_with_cuda else "install the CUDA toolkit"
    with serve("--model", model) as server:
        assert "pooling on the CPU" in server.log
        assert reason in server.log
    result = run("sparch-server", "--model", model, *LOCAL, "--device", "cuda")
    assert result.returncode == 1
    assert reason in result.stderr


def test_with_a_gpu_auto_takes_it_and_cpu_does_not(model):
    with serve("--model", model, program=SIMULATED, metrics="127.0.0.1:0") as server:
        assert "pooling on GPU 0 (simulated" in server.log
        assert server.metrics()['sparch_table_bytes{device="cuda:0",model="ranker"}'] == 20 * 48
    with serve("--model", model, "--device", "cpu", program=SIMULATED) as server:
        assert "GPU" not in server.log


def test_a_sticky_error_turns_health_to_not_serving(model, monkeypatch):
    # The first launch warms the model.
    monkeypatch.setenv("SPARCH_SIMULATOR_FAULTING_LAUNCH", "3")
    names = "", "sparch.v1.Inference", "ranker", "liveness"
    with serve("--model", model, program=SIMULATED) as server:
        server.predict("ranker", documented_request())
        assert set(health(server.target, *names)) == {"SERVING"}
        predict = ["predict", "--target", server.target, "--model", "ranker", "-"]
        error = run("sparch", *predict, stdin=json.dumps(documented_request())).stderr
        assert "UNAVAILABLE" in error
        assert "must restart" in error
        assert set(health(server.target, *names)) == {"NOT_SERVING"}


def test_set_up_says_what_to_install_on_a_gpu_host_without_a_toolkit():
    def set_up(has_gpu, find_nvcc):
        script = f"""source scripts/lib/common.sh
            need_packages() {{ :; }}; optional_flags() {{ :; }}; cmake() {{ :; }}; ninja() {{ :; }}
            has_gpu() {{ {has_gpu}; }}; find_nvcc() {{ {find_nvcc}; }}
            build release"""
        command = ["bash", "-c", script]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr

    assert "install cuda-toolkit" in set_up(has_gpu="true", find_nvcc="false")
    assert "cuda-toolkit" not in set_up(has_gpu="true", find_nvcc="true")
    assert "cuda-toolkit" not in set_up(has_gpu="false", find_nvcc="false")
