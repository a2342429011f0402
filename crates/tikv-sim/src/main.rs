//! Runs the simulator as a process, for tests that start servers of their own.

use std::io::BufRead;
use std::process::ExitCode;
use std::str::FromStr;
use std::time::Duration;

use tikv_sim::{Config, Faults, PdVersion, Simulator};

const USAGE: &str = "\
Usage: tikv-sim [--name value]...

A test double for PD and TiKV. It listens on loopback and keeps its data in memory.
It prints one line when it listens, and then answers each line of its standard input with one line.

  stats                  a JSON object with calls, raft_writes and regions
  kill N, freeze N       store N, counted from 1, dies or stops answering
  revive N               it comes back
  clock-jump MS          PD's clock jumps ahead, and stands still until real time has caught up
  move-pd-leader         the next member leads PD, and the clock jumps by 5 seconds
  disk-full yes|no       the stores' disks are nearly full, or have room again

Options:

  --port N               PD's port, or 0 for a free one; all other ports are free ones [2379]
  --pd-members N         number of PD's members [1]
  --pd-version N         8 or 9, which differ in their calls for garbage collection [8]
  --stores N             number of stores [3]
  --latency-ms MS        added to every call [0]
  --region-split-kib N   size above which a region splits [262144]
  --election-ms MS       how long a dead or frozen store's regions have no leader [100]
  --hibernate yes|no     whether elections wait until a follower is asked [no]
  --seed N               seed of the random faults [0]

Faults, each as a chance per call from 0 to 1. Later options override earlier ones.

  --faults P             all of them, the two outages at a tenth of P
  --split P  --leader-move P  --busy P  --store-death P  --pd-outage P
  --delay P  --duplicate P  --lost-request P  --lost-reply P
  --max-delay-ms MS      bound on delays and on the lag of duplicates [50]
  --outage-ms MS         length of an outage of a store or PD [300]
  --silence-ms MS        how long a lost call hangs before it fails [0]";

/// The port that clients expect PD on.
const DEFAULT_PORT: u16 = 2379;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect();
    if args.iter().any(|arg| arg == "--help" || arg == "-h") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    match parse(&args[1..]).and_then(start) {
        Ok(simulator) => {
            println!("PD is listening on {}", simulator.pd_address());
            // The process runs on when its input ends.
            for line in std::io::stdin().lock().split(b'\n').map_while(Result::ok) {
                match obey(&simulator, &String::from_utf8_lossy(&line)) {
                    Ok(answer) => println!("{answer}"),
                    Err(why) => println!("error: the command {why}; see --help"),
                }
            }
            loop {
                std::thread::park();
            }
        }
        Err(message) => {
            eprintln!("tikv-sim: {message}");
            ExitCode::FAILURE
        }
    }
}

fn obey(simulator: &Simulator, line: &str) -> Result<String, &'static str> {
    let store = |value: &str| {
        let store = number(value).ok().filter(|id| (1..=simulator.store_count()).contains(id));
        store.ok_or("needs the number of a store")
    };
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["stats"] => {
            let (counts, regions) = (simulator.counts(), simulator.region_count());
            let (calls, writes) = (counts.total(), counts.raft_writes);
            return Ok(format!(
                r#"{{"calls": {calls}, "raft_writes": {writes}, "regions": {regions}}}"#
            ));
        }
        ["kill", id] => simulator.kill_store(store(id)?),
        ["freeze", id] => simulator.freeze_store(store(id)?),
        ["revive", id] => simulator.revive_store(store(id)?),
        ["clock-jump", ms] => simulator.jump_clock(millis(ms)?),
        ["move-pd-leader"] => return Ok(format!("member {} leads", simulator.move_pd_leader())),
        ["disk-full", value] => simulator.set_disks_full(yes_or_no(value)?),
        _ => return Err("is not known"),
    }
    Ok("ok".into())
}

fn start(config: Config) -> Result<Simulator, String> {
    let port = config.port;
    Simulator::start(config).map_err(|error| format!("cannot start on port {port}: {error}"))
}

fn parse(args: &[String]) -> Result<Config, String> {
    let mut config = Config { port: DEFAULT_PORT, ..Config::default() };
    for option in args.chunks(2) {
        let (name, value) = (&option[0], option.get(1).map_or("", String::as_str));
        set(&mut config, name, value).map_err(|why| format!("{name} {why}; see --help"))?;
    }
    Ok(config)
}

fn set(config: &mut Config, name: &str, value: &str) -> Result<(), &'static str> {
    let faults = &mut config.faults;
    match name {
        "--port" => config.port = number(value)?,
        "--pd-version" => {
            config.pd_version = match value {
                "8" => PdVersion::V8,
                "9" => PdVersion::V9,
                _ => return Err("needs 8 or 9"),
            };
        }
        "--pd-members" => config.pd_members = number(value)?,
        "--hibernate" => config.hibernate = yes_or_no(value)?,
        "--stores" => config.stores = number(value)?,
        "--latency-ms" => config.latency = millis(value)?,
        "--region-split-kib" => {
            config.region_split_bytes = number::<usize>(value)?.saturating_mul(1024);
        }
        "--election-ms" => config.election_delay = millis(value)?,
        "--seed" => config.seed = number(value)?,
        "--faults" => {
            let Faults { max_delay, outage, silence, .. } = *faults;
            *faults = Faults { max_delay, outage, silence, ..Faults::all(chance(value)?) };
        }
        "--split" => faults.split = chance(value)?,
        "--leader-move" => faults.leader_move = chance(value)?,
        "--busy" => faults.busy = chance(value)?,
        "--store-death" => faults.store_death = chance(value)?,
        "--pd-outage" => faults.pd_outage = chance(value)?,
        "--delay" => faults.delay = chance(value)?,
        "--duplicate" => faults.duplicate = chance(value)?,
        "--lost-request" => faults.lost_request = chance(value)?,
        "--lost-reply" => faults.lost_reply = chance(value)?,
        "--max-delay-ms" => faults.max_delay = millis(value)?,
        "--outage-ms" => faults.outage = millis(value)?,
        "--silence-ms" => faults.silence = millis(value)?,
        _ => return Err("is not an option"),
    }
    Ok(())
}

fn number<T: FromStr>(value: &str) -> Result<T, &'static str> {
    value.parse().map_err(|_| "needs a whole number in range")
}

fn yes_or_no(value: &str) -> Result<bool, &'static str> {
    match value {
        "yes" => Ok(true),
        "no" => Ok(false),
        _ => Err("needs yes or no"),
    }
}

fn millis(value: &str) -> Result<Duration, &'static str> {
    number::<u32>(value).map(|ms| Duration::from_millis(ms.into()))
}

fn chance(value: &str) -> Result<f64, &'static str> {
    let chance = value.parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or("needs a chance from 0 to 1")
}
