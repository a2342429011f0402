//! Starting and stopping, as a process and as a library.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use rutile_tikv_proto::pdpb::GetAllStoresRequest;
use rutile_tikv_proto::timestamp::physical_ms;
use tikv_sim::{Config, Simulator};

use crate::raw::Raw;

const PROGRAM: &str = env!("CARGO_BIN_EXE_tikv-sim");

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn the_program_serves_a_cluster_on_loopback() {
    let mut command = Command::new(PROGRAM);
    command.args(["--port", "0", "--stores", "5"]).stdout(Stdio::piped());
    let mut process = Process(command.spawn().unwrap());
    let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let db = Raw::connect(line.rsplit(' ').next().unwrap(), "raw").await;
    db.write(&["k=1"]).await;
    assert_eq!(db.read("k").await, "1");

    let anonymous = GetAllStoresRequest::default();
    assert!(db.pd.clone().get_all_stores(anonymous).await.is_err());
    let request = GetAllStoresRequest { header: db.header, ..anonymous };
    let stores = db.pd.clone().get_all_stores(request).await.unwrap().into_inner().stores;
    assert_eq!(stores.len(), 5);
    assert!(stores.iter().all(|store| store.address.starts_with("127.0.0.1:")));
}

#[tokio::test]
async fn each_line_of_input_is_obeyed_and_answered() {
    let mut command = Command::new(PROGRAM);
    command.args(["--port", "0", "--election-ms", "600000"]);
    let mut process =
        Process(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut answers = BufReader::new(process.0.stdout.take().unwrap()).lines();
    let db =
        Raw::connect(answers.next().unwrap().unwrap().rsplit(' ').next().unwrap(), "raw").await;
    let mut tell = |line: &str| {
        writeln!(process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
        answers.next().unwrap().unwrap()
    };
    assert_eq!(tell("stats"), r#"{"calls": 1, "raft_writes": 0, "regions": 1}"#);
    db.write(&["k=1"]).await;
    assert!(tell("stats").contains(r#""raft_writes": 2,"#));

    assert_eq!(tell("kill 1"), "ok");
    assert!(db.send_via(&db.route("k").await, db.get("k", 1)).await.is_err());
    assert_eq!(tell("revive 1"), "ok");
    assert_eq!(db.read("k").await, "1");

    let before = physical_ms(db.ts().await);
    assert_eq!(tell("clock-jump 600000"), "ok");
    assert!(physical_ms(db.ts().await) >= before + 600_000);
    for line in ["", "kill 0", "kill 4", "revive", "clock-jump soon", "dance"] {
        assert!(tell(line).starts_with("error: "), "{line}");
    }
}

#[test]
fn bad_options_are_named() {
    let taken = Simulator::start(Config::default()).unwrap();
    let address = taken.pd_address();
    let port = address.rsplit(':').next().unwrap();
    let cases: [(&[&str], &str); 6] = [
        (&["--colour", "red"], "--colour is not an option"),
        (&["--port"], "--port needs a whole number"),
        (&["--busy", "1.5"], "--busy needs a chance"),
        (&["--stores", "0"], "from 1 to 99"),
        (&["--stores", "100"], "from 1 to 99"),
        (&["--port", port], "cannot start on port"),
    ];
    for (args, message) in cases {
        let output = Command::new(PROGRAM).args(args).output().unwrap();
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains(message), "{output:?}");
    }
}

#[test]
fn dropping_the_simulator_closes_its_connections() {
    let sim = Simulator::start(Config::default()).unwrap();
    let _outliving = sim.controls();
    let mut connection = TcpStream::connect(sim.pd_address()).unwrap();
    // The server speaks first, so this shows that the connection has been accepted.
    connection.read_exact(&mut [0]).unwrap();
    drop(sim);
    connection.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    connection.read_to_end(&mut Vec::new()).unwrap();
}
