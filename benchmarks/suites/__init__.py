"""The suites, by name. Each takes the settings, and writes to a report."""

from benchmarks.suites import chunks, hosts, peers, plan, scale, soak

SUITES = {
    "step": peers.step,
    "bf16": peers.bf16,
    "accumulate": peers.accumulate,
    "tiny": peers.tiny,
    "heavy": peers.heavy,
    "single": peers.single,
    "scale": scale.scale,
    "soak": soak.soak,
    "chunks": chunks.chunks,
    "plan": plan.plan,
    "hosts": hosts.hosts,
    "slow-link": hosts.slow_link,
    "traffic": hosts.traffic,
    "gpu": peers.gpu,
}
