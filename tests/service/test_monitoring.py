"""The alert rules and the dashboard, on a real Prometheus."""

import contextlib
import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from servicing import crash, run

from helpers import running
from rig import KIB, make_samples, wait_for
from rig.programs import find_program

ALERTS = Path(__file__).parents[2] / "systemd/stoker-alerts.yml"
DASHBOARD = ALERTS.with_name("stoker-dashboard.json")
METRICS, SERVER = "127.0.0.1:9633", "127.0.0.1:9090"

pytestmark = pytest.mark.frameworks


def promtool():
    return find_program("PROMTOOL", "promtool")


@pytest.fixture
def in_network():
    """The words that run a command in a network of this test's own, which has only a loopback."""
    command = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo; exec sleep 600"]
    with running(subprocess.Popen(command, stdout=subprocess.PIPE)) as holder:
        assert holder.stdout.readline()
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@contextlib.contextmanager
def prometheus(in_network, scratch):
    """Yields a function that evaluates an expression."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "stoker", "static_configs": [{"targets": [METRICS]}]}],
    }
    (scratch / "prometheus.yml").write_text(json.dumps(config))
    program = find_program("PROMETHEUS", promtool().with_name("prometheus"))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={SERVER}"]

    def query(expression):
        words = [promtool(), "query", "-o", "json", "instant", f"http://{SERVER}", expression]
        return json.loads(run(*in_network, *words, check=False).stdout or "[]")

    with running(subprocess.Popen([*in_network, program, *flags], cwd=scratch)):
        yield query


def test_every_query_finds_data_of_a_running_mount(in_network, scratch, share, mount):
    root = mount(share.path, "--metrics", METRICS, prefix=in_network).path
    names = make_samples(share.disk / "train", 120, KIB)
    random.Random(0).shuffle(names)

    dashboard = json.loads(DASHBOARD.read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        expressions += re.findall(r"label_values\((.*), \w+\)", variable["query"])
    expressions += re.findall(r"stoker_\w+", ALERTS.read_text())
    assert len(expressions) > 20

    with prometheus(in_network, scratch) as query:
        for name in names:
            (root / "train" / name).read_bytes()
        for expression in expressions:
            filled = re.sub(r"\$(instance|mountpoint)", ".*", expression).replace("$__rate_interval", "1m")
            wait_for(lambda filled=filled: query(filled), f"data for {filled}", 60, 0.5)

        assert query("ALERTS") == []
        crash(root)
        [alert] = wait_for(lambda: query('ALERTS{alertstate="firing"}'), "an alert", 60, 0.5)
    assert (alert["metric"]["alertname"], alert["metric"]["mountpoint"]) == ("StokerRestarting", str(root))


@pytest.mark.parametrize(
    ("alert", "metric", "harmless", "alarming"),
    [
        ("StokerJobsWaiting", "stall_seconds_total", "0+6x30", "0+50x30"),
        ("StokerOldBacklog", "oldest_dirty_seconds", "30x30", "0+60x30"),
        ("StokerDiskFailing", "damaged_bytes_total", "4096x30", "0x20 4096x10"),
        ("StokerDiskFailing", "failed_disks", "0x30", "1x30"),
        ("StokerRestarting", "restarts_total", "3x30", "0x20 1x10"),
    ],
)
def test_an_alert_fires_for_the_mount_in_trouble_alone(scratch, alert, metric, harmless, alarming):
    run(promtool(), "check", "rules", ALERTS)
    series = [
        {"series": f'stoker_{metric}{{mountpoint="{mountpoint}"}}', "values": values}
        for mountpoint, values in [("/well", harmless), ("/ill", alarming)]
    ]
    check = {
        "expr": 'count by (alertname, mountpoint) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}", mountpoint="/ill"}}', "value": 1}],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (scratch / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    run(promtool(), "test", "rules", scratch / "test.yml")
