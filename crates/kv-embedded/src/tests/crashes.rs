//! Kills, power cuts and failing writes at any moment, also during the recovery from the last one.
//! The store must open, with the data of some commit that is no earlier than the last promised.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::simulated_disk::{Contents, Plan, Planted, SimulatedDisk};
use super::*;

const CRASHES_PER_SEED: usize = 5;
const MAX_COMMITS_PER_CRASH: usize = 150;

fn options(dir: &Path, fsync: Fsync, seed: u64) -> Options {
    let commit_thread = Some(seed.is_multiple_of(2));
    let cache_bytes = [0, 1 << 20][(seed / 2 % 2) as usize];
    Options { fsync, commit_thread, cache_bytes, memtable_bytes: 16 << 10, ..Options::new(dir) }
}

/// Runs the store until the planned crash. `history` has the data after each commit.
fn run_until_crash(
    disk: &SimulatedDisk,
    options: &Options,
    history: &mut Vec<Model>,
    rng: &mut SmallRng,
) -> std::result::Result<(), String> {
    let files: Arc<dyn Files> = Arc::new(disk.clone());
    let store = match Embedded::open_on(options, Clock::system(), &files) {
        Ok(store) => store,
        Err(_) if disk.state().has_failed => return Ok(()),
        Err(error) => return Err(format!("it does not open: {error}")),
    };
    let found = contents(&store).map_err(|error| error.to_string())?;
    let count = found.get(&key("count")).map_or(0, |count| count.clone().get_u64());
    let promised = disk.state().promised[0];
    if count < promised || history.get(count as usize) != Some(&found) {
        return Err(format!("it has commit {count} or other data, and {promised} was promised"));
    }
    // What has been served must stay.
    disk.state().promised = [count; 2];
    if disk.state().crash.is_some() {
        return Ok(());
    }
    history.truncate(count as usize + 1);
    for count in (count + 1..).take(MAX_COMMITS_PER_CRASH) {
        let mut model = history[history.len() - 1].clone();
        let mut writes = random_writes(&model, 150, rng);
        writes.insert(key("count"), Some(count.to_be_bytes().to_vec().into()));
        apply(&mut model, &writes);
        let (observer, is_synced) = (disk.clone(), options.fsync == Fsync::Always);
        let on_durable: Callback = Box::new(move || {
            let promised = &mut observer.state().promised;
            *promised = [count, if is_synced { count } else { promised[1] }];
        });
        let batch = WriteBatch { on_durable: Some(on_durable), ..batch(writes) };
        history.push(model);
        if store.begin(&[]).unwrap().commit(batch).is_err() || disk.state().crash.is_some() {
            break;
        }
        // As the timer does, but more often.
        if options.fsync == Fsync::EverySecond && rng.random_ratio(1, 10) {
            let written = disk.state().promised[0];
            if store.shared.sync_log(store.shared.log.as_ref().unwrap()).is_ok() {
                disk.state().promised[1] = written;
            }
        }
    }
    disk.state().crash();
    Ok(())
}

fn simulate(seed: u64, fsync: Fsync, planted: Option<Planted>) -> std::result::Result<(), String> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let (mut contents, mut promised, mut history) =
        (Contents::default(), [0; 2], vec![Model::new()]);
    for round in 0..=CRASHES_PER_SEED {
        let latest = if rng.random_ratio(1, 4) { 25 } else { 400 };
        let crash_at = if round == CRASHES_PER_SEED { 1 } else { rng.random_range(1..latest) };
        let fails = round < CRASHES_PER_SEED && rng.random_ratio(1, 4);
        let plan = match fails {
            true => Plan { crash_at: crash_at + 60, fail_at: Some(crash_at), planted },
            false => Plan { crash_at, fail_at: None, planted },
        };
        let disk = SimulatedDisk::mount(contents, promised, plan);
        run_until_crash(&disk, &options(disk.dir.path(), fsync, seed), &mut history, &mut rng)
            .map_err(|fault| format!("seed {seed}, {fsync:?}, start {round}: {fault}"))?;
        let mut state = disk.state();
        let crash = state.crash();
        (contents, promised) = match fails || rng.random_ratio(2, 3) {
            true => (crash.contents.after_power_cut(&mut rng), [crash.promised[1]; 2]),
            false => (crash.contents.clone(), crash.promised),
        };
    }
    Ok(())
}

#[test]
fn nothing_that_was_promised_is_lost() {
    for seed in 0..if is_full_run() { 400 } else { 25 } {
        for fsync in [Fsync::Always, Fsync::EverySecond, Fsync::No] {
            simulate(seed, fsync, None).unwrap();
        }
    }
}

#[test]
fn each_forgotten_sync_is_caught() {
    for planted in [Planted::Segment, Planted::Manifest, Planted::Table, Planted::Folder] {
        let is_caught = (0..200).any(|seed| simulate(seed, Fsync::Always, Some(planted)).is_err());
        assert!(is_caught, "{planted:?}");
    }
}
