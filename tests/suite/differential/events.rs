//! Compares the keyspace events that the two servers raise.

use anyhow::{Result, ensure};

use crate::support::backend::Deployment;
use crate::support::client::{Client, words};
use crate::support::reply::Reply;

/// A subscriber on the server under test, and one on Redis.
pub struct Listeners([Client; 2]);

impl Listeners {
    pub fn start(servers: [&dyn Deployment; 2]) -> Result<Listeners> {
        let listen = |server: &dyn Deployment| -> Result<Client> {
            let mut client = server.connect(0)?;
            client.run("CONFIG SET notify-keyspace-events AEnocSTIV")?;
            client.run("PSUBSCRIBE *")?;
            Ok(client)
        };
        Ok(Listeners([listen(servers[0])?, listen(servers[1])?]))
    }

    /// Checks the events of all commands that have been answered since the last call.
    pub fn compare(&mut self) -> Result<()> {
        let (actual, expected) = (heard(&mut self.0[0])?, heard(&mut self.0[1])?);
        ensure!(
            actual == expected,
            "the events differ\n# Redis: {expected:#?}\n# under test: {actual:#?}"
        );
        Ok(())
    }
}

/// On one front end, the answer to PING follows every message that was published before it.
fn heard(client: &mut Client) -> Result<Vec<String>> {
    client.send(&[words("PING")])?;
    let mut events = Vec::new();
    while let [_, _, Reply::Bulk(event), key] = client.read()?.items()? {
        events.push(format!("{} {key}", event.escape_ascii()));
    }
    Ok(events)
}
