"""The traffic of examples/everything, with costs that were measured on two cores."""

from itertools import pairwise
from statistics import mean

from headway.scheduling import CostModel, ModelPlan, Tenant
from tests.scheduling.simulation import BULK, INTERACTIVE, Simulation, generating
from tests.scheduling.speech import AUDIO, TEXT, Listener

RUN_MS = 60_000


def everything(seed, slowdown=1.0, drift=1.0):
    """Returns the fraction of its targets that each live tenant met.

    The rates suit a device that is `slowdown` times slower, which then slows by `drift` more.
    """

    def cost(*terms):
        return CostModel(*(slowdown * drift * term for term in terms))

    embed = ModelPlan("embed", cost(2.8, 0.14, 1e-4), 768)
    rerank = ModelPlan("rerank", cost(5, 0.12, 1e-4), 1024)
    chat = ModelPlan("chat", cost(12, 1.4, 1e-4), 512, divisible=True, step_ms=90, blocks=512)
    play_cost = 0.065 * slowdown * drift
    text = ModelPlan(TEXT.name, cost(8, 0.22, 1e-4), 800, padded=True, play_cost=play_cost)
    audio = ModelPlan(AUDIO.name, cost(10, 0.62, 1e-6), 512, padded=True)
    sim = Simulation(seed, [embed, rerank, chat, text, audio], lanes=1)
    sim.flood(Tenant("ingest"), BULK, embed, sim.texts(8, 160, 220), 4, end=RUN_MS)
    book = Listener(sim, Tenant("audiobook"), BULK, 3600)
    sim.at(RUN_MS, book.close)

    def send(name, plan, lengths, per_second, **options):
        times = (per_second / slowdown, 0, RUN_MS)
        return sim.poisson(Tenant(name), INTERACTIVE, plan, lengths, *times, **options)

    def speak():
        voices.append(Listener(sim, Tenant("voice"), INTERACTIVE, sim.random.uniform(1.6, 4.8)))

    search = send("search", embed, sim.texts(1, 6, 20), 28)
    ranking = send("ranking", rerank, sim.texts(5, 20, 42), 5.2)
    answers = send("assistant", chat, sim.texts(1, 42, 58), 0.52, script=generating(16), shared=24)
    voices, when = [], 0
    while (when := when + sim.random.expovariate(0.54 / slowdown / 1000)) < RUN_MS:
        sim.at(when, speak)
    sim.run()
    assert not any(each.underrun_ms for each in voices)
    target_ms = INTERACTIVE.first_output_ms
    gaps_ms = [later - earlier for each in answers for earlier, later in pairwise(each.outputs)]
    met = {
        "search": [each.latency <= target_ms for each in search],
        "ranking": [each.latency <= target_ms for each in ranking],
        "assistant": [each.outputs[0] - each.arrived <= target_ms for each in answers]
        + [ms <= INTERACTIVE.gap_ms for ms in gaps_ms],
        "voice": [each.first_ms <= target_ms for each in voices],
    }
    return {name: sum(own) / len(own) for name, own in met.items()}


def test_every_live_tenant_meets_its_targets_on_a_slow_device():
    rounds = [everything(seed, slowdown=1.4, drift=1.15) for seed in range(6)]
    met = {name: mean(each[name] for each in rounds) for name in rounds[0]}
    assert min(met.values()) >= 0.98, met
