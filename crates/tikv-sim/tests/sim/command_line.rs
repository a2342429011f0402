//! Starting and stopping, as a process and as a library.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use rutile_tikv_proto::pdpb::GetAllStoresRequest;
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
