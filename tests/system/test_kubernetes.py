"""What the Kubernetes examples must say for a job to outlive its faults."""

import pytest
import yaml
from jobs import ROOT

FOLDER = ROOT / "examples" / "kubernetes"
OBJECTS = {found["kind"]: found for file in FOLDER.glob("*.yaml") for found in yaml.safe_load_all(file.read_text())}


def pods_and_limit(kind):
    spec = OBJECTS[kind]["spec"]
    if kind == "Job":
        return [spec["template"]["spec"]] * spec["completions"], spec["backoffLimit"]
    pods = [role["template"]["spec"] for role in spec["tfReplicaSpecs"].values() for _ in range(role["replicas"])]
    return pods, spec["runPolicy"]["backoffLimit"]


@pytest.mark.parametrize("kind", ["Job", "TFJob"])
def test_checkpoints_are_on_a_volume_and_ten_faults_are_allowed(kind):
    pods, limit = pods_and_limit(kind)
    assert 10 * len(pods) < limit  # The controller fails a job once the sum of its restarts reaches the limit.
    claim = OBJECTS["PersistentVolumeClaim"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for pod in pods:
        [container] = pod["containers"]
        [mount] = [mount for mount in container["volumeMounts"] if mount["mountPath"] == container["workingDir"]]
        [volume] = [volume for volume in pod["volumes"] if volume["name"] == mount["name"]]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
