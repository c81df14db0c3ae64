import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagedmoe.common.errors import UserError
from pagedmoe.compare.platforms import SOURCED, read_platform
from pagedmoe.configs import config_names


@pytest.mark.parametrize("name", config_names("platforms"))
def test_every_figure_has_a_source_and_every_price_a_date(name):
    platform = read_platform(name)
    for field in SOURCED:
        if getattr(platform, field):
            assert "user" not in platform.sources[field]
    assert platform.price_per_hour and all(price.date and price.source for price in platform.prices)
    assert platform.devices == 1 or platform.interconnect


def test_the_studys_machines():
    machines = [read_platform(name, {"provider": "google"}) for name in ("tpu-v5p-8", "tpu-v6e-8", "gpu-h100-2")]
    assert [(one.devices, one.price_per_hour) for one in machines] == [(4, 16.80), (8, 21.52), (2, 22.12)]


def test_v6e_hosts_are_as_google_lists_them():
    assert [read_platform(f"tpu-v6e-{chips}").host_memory / 1e9 for chips in (1, 4, 8)] == [176, 720, 1440]


@pytest.mark.parametrize(
    ("asked", "chosen", "price"),
    [
        (None, "Small on demand", 4),
        ("BIG", "Big Cloud on demand", 10),
        ("on-demand", "Small on demand", 4),
        ("spot", "Big Cloud spot", 3),
        ("owned", "owned", 2 * (8760 / 2 / 8760 + 0.5 * 0.2)),
    ],
)
def test_a_price_is_chosen_by_its_words(asked, chosen, price):
    prices = [{"provider": "Big Cloud", "on_demand": 5, "spot": 1.5}, {"provider": "Small", "on_demand": 2}]
    prices.append({"purchase": 8760, "years": 2, "watts": 500, "price_per_kwh": 0.2})
    platform = read_platform("gpu-h100-2", {"prices": prices} | ({"provider": asked} if asked else {}))
    assert (platform.provider, platform.price_per_hour) == (chosen, pytest.approx(price))


def test_cpu_is_this_machine():
    cpu = read_platform("cpu")
    assert cpu.device_memory == psutil.virtual_memory().total and 1 <= cpu.compute_units <= psutil.cpu_count()


def test_a_users_platform_inherits_and_scales(tmp_path):
    (tmp_path / "base.yaml").write_text("based_on: gpu-h100-2\nprovider: Google Cloud\nhost_link: 25GB/s\n")
    (tmp_path / "mine.yaml").write_text("based_on: base.yaml\ndevices: 4\n")
    mine = read_platform("mine.yaml", beside=tmp_path)
    assert (mine.name, mine.devices, mine.host_link, mine.price_per_hour) == ("mine", 4, 25 * 10**9, 44.24)
    assert mine.sources["host_link"] == "Given by the user" and "2605.25645" in mine.sources["price_per_hour"]


@pytest.mark.parametrize(("name", "spelt"), [("gpu-h100-1", 9), ("tpu-v6e-1", "v6e"), ("tpu-v5e-1", "TPU-v5e")])
def test_a_generation_is_taken_as_people_spell_it(name, spelt):
    assert read_platform(name, {"generation": spelt}).generation == read_platform(name).generation


def test_a_rate_that_may_be_in_bits_gets_a_warning(caplog):
    read_platform("gpu-h100-8", {"interconnect": "400GB/s"})
    assert not caplog.text
    assert read_platform("gpu-h100-8", {"interconnect": "400Gb/s"}).interconnect == 400e9 and "bits" in caplog.text


def test_an_inherited_price_takes_the_users_date_and_source():
    own = read_platform("gpu-h100-2", {"price_date": "2026-09", "sources": {"price_per_hour": "Our contract"}})
    assert (own.price_date, own.sources["price_per_hour"]) == ("2026-09", "Our contract")


def test_a_new_price_drops_the_old_date_and_source():
    platform = read_platform("tpu-v6e-8", {"price_per_hour": "12.5"})
    assert (platform.price_per_hour, platform.price_date) == (12.5, None)
    assert "study" not in platform.sources["price_per_hour"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("based_on: cpu\nprice_per_huor: 3", "unknown key 'price_per_huor'; did you mean price_per_hour?"),
        ("based_on: cpu\nsources: {host_lnk: x}", "did you mean host_link?"),
        ("based_on: cpu\nprice_per_hour: 3\nprice_per_hour: 4", "set twice"),
        ("based_on: tpu-v6e8", "did you mean tpu-v6e-8?"),
        ("based_on: mine.yaml", "based on itself"),
        ("based_on: gpu-h100-1\ndevice_memory: 80", "a size such as 80GB"),
        ("based_on: gpu-h100-1\nprice_per_hour: -1", "above 0"),
        ("based_on: gpu-h100-1\nprice_date: May", "a date such as"),
        ("based_on: gpu-gh200-1\ndevices: 2", "lacks interconnect"),
        ("based_on: cpu\nprices: 3", "as a list"),
        ("based_on: cpu\nprices: [{provider: X}]", "add on_demand or spot"),
        ("based_on: cpu\nprices: [{purchase: 900}]", "lacks the key watts"),
        ("based_on: cpu\nprice_per_hour: 3\nprovider: AWS", "keep one"),
        ("kind: gpu", "lacks generation, devices"),
        ("- a list", "key: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError) as caught:
        read_platform(str(tmp_path / "mine.yaml"))
    assert message in str(caught.value)


_SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("019.-e GBk/s", max_size=6) | st.just("9GB")
)


@given(
    st.sampled_from([*SOURCED, "devices", "kind", "price_date", "sources", "prices", "provider"]),
    _SCALARS | st.lists(_SCALARS),
)
def test_any_value_is_refused_or_usable(key, value):
    try:
        platform = read_platform("gpu-h100-2", {key: value})
    except UserError:
        return
    assert all(0 < getattr(platform, field) < float("inf") for field in SOURCED if field != "price_per_hour")
