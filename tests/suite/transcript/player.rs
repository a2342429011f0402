//! Plays a script against a fresh database and notes where the replies differ.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::filter::Filter;
use super::pattern;
use super::script::{Action, Kind, Script, Step};
use super::words::{Variables, Word, expand};
use crate::support::backend::{Backend, Deployment, Time, wait_for_links};
use crate::support::client::Client;
use crate::support::reply::Reply;
use crate::support::{PATIENCE, redis, text};

/// How long `@quiet` listens. Too short a time can only miss a fault, never invent one.
const QUIET_TIME: Duration = Duration::from_millis(50);
const POLL_TIME: Duration = Duration::from_millis(10);

pub struct Mismatch {
    /// An index into the script's steps.
    pub step: usize,
    /// The reply, with the expected patterns kept where they fit.
    pub actual: Vec<String>,
}

/// Plays on after a wrong reply, to show them all. An error, such as a hang, ends the script.
pub fn play(script: &Script, backend: Backend, mismatches: &mut Vec<Mismatch>) -> Result<()> {
    let loads_modules = script.needs_modules && backend == Backend::Redis;
    let modules = if loads_modules { redis::module_options() } else { Vec::new() };
    let mut player = Player {
        backend,
        options: modules.clone(),
        modules,
        clients: HashMap::new(),
        names: Vec::new(),
        spreads_clients: true,
        deployment: None,
        variables: Variables::new(),
    };
    for (index, step) in script.steps.iter().enumerate() {
        if step.is_rutile_only && backend == Backend::Redis {
            continue;
        }
        let actual = player
            .step(step)
            .with_context(|| format!("line {}: {}", step.line_number, step.text))?;
        if !pattern::matches(&step.expected, &actual, &player.variables) {
            let actual = pattern::merge(&step.expected, &actual, &player.variables);
            mismatches.push(Mismatch { step: index, actual });
        }
    }
    player.clients.clear();
    player.deployment.map_or(Ok(()), |mut deployment| deployment.stop_and_check())
}

struct Player {
    backend: Backend,
    options: Vec<String>,
    /// The options that load modules, which `@options` does not replace.
    modules: Vec<String>,
    clients: HashMap<String, Client>,
    /// In order of first use, which decides each client's front end.
    names: Vec<String>,
    spreads_clients: bool,
    /// Started on first use, after any `@options`.
    deployment: Option<Box<dyn Deployment>>,
    variables: Variables,
}

impl Player {
    fn step(&mut self, step: &Step) -> Result<Vec<String>> {
        match &step.kind {
            Kind::Remark => {}
            Kind::Clock(by) => self.deployment()?.advance_clock(*by),
            Kind::Options(options) => self.options = [&options[..], &self.modules].concat(),
            Kind::OneFrontEnd => self.spreads_clients = false,
            Kind::Linked => wait_for_links(&self.deployment()?.addresses())?,
            Kind::Restart => {
                self.clients.clear();
                let options = self.options.clone();
                self.deployment()?.restart(&options)?;
            }
            Kind::Exchange { client, action, filters } => {
                let deadline = Instant::now() + PATIENCE;
                loop {
                    let actual = self.exchange(client, action, filters)?;
                    let is_waiting = matches!(action, Action::Until(_))
                        && !pattern::matches(&step.expected, &actual, &self.variables);
                    if !is_waiting || Instant::now() > deadline {
                        return Ok(actual);
                    }
                    std::thread::sleep(POLL_TIME);
                }
            }
        }
        Ok(Vec::new())
    }

    fn deployment(&mut self) -> Result<&mut Box<dyn Deployment>> {
        let deployment = match self.deployment.take() {
            Some(running) => running,
            None => self.backend.start(Time::Manual, &self.options)?,
        };
        Ok(self.deployment.insert(deployment))
    }

    fn take_client(&mut self, name: &str) -> Result<Client> {
        if let Some(client) = self.clients.remove(name) {
            return Ok(client);
        }
        let n = self.names.iter().position(|known| known == name).unwrap_or_else(|| {
            self.names.push(name.into());
            self.names.len() - 1
        });
        let n = if self.spreads_clients { n } else { 0 };
        self.deployment()?.connect(n)
    }

    /// A client whose connection ends is forgotten, so its name connects afresh on its next use.
    fn exchange(&mut self, name: &str, action: &Action, filters: &[Filter]) -> Result<Vec<String>> {
        let now_ms = self.deployment()?.now_ms();
        self.variables.insert("now_ms".into(), now_ms.to_string().into());
        self.variables.insert("now".into(), (now_ms / 1000).to_string().into());
        let mut client = self.take_client(name)?;
        let lines = match act(&mut client, action, &self.variables)? {
            Outcome::Disconnected => return Ok(Vec::new()),
            Outcome::ClosedByServer => return Ok(vec!["(closed)".into()]),
            Outcome::Nothing => Vec::new(),
            Outcome::One(reply) => text::lines(&self.filter(reply, filters)?),
            Outcome::Many(replies) if filters.is_empty() => runs(&replies),
            Outcome::Many(replies) => text::lines(&self.filter(Reply::Array(replies), filters)?),
        };
        self.clients.insert(name.into(), client);
        Ok(lines)
    }

    fn filter(&mut self, reply: Reply, filters: &[Filter]) -> Result<Reply> {
        if reply.is_error() {
            return Ok(reply);
        }
        filters.iter().try_fold(reply, |reply, filter| filter.apply(reply, &mut self.variables))
    }
}

enum Outcome {
    Nothing,
    One(Reply),
    Many(Vec<Reply>),
    ClosedByServer,
    Disconnected,
}

fn act(client: &mut Client, action: &Action, variables: &Variables) -> Result<Outcome> {
    match action {
        Action::Call(words) | Action::Until(words) | Action::Send(words) => {
            client.send(&[expand(words, variables)?])?;
        }
        Action::Raw(bytes) | Action::SendRaw(bytes) => {
            client.send_raw(&bytes.expand(variables)?)?
        }
        Action::Repeat(count, words) => {
            let nth = |i: usize| expand(words, &with(variables, "i", i.to_string().as_bytes()));
            let commands = (1..=*count).map(nth).collect::<Result<Vec<_>>>()?;
            return client.pipeline(&commands).map(Outcome::Many);
        }
        Action::Walk { scan, on_page } => {
            return walk(client, scan, on_page, variables).map(Outcome::One);
        }
        Action::Quiet if client.is_quiet_for(QUIET_TIME)? => return Ok(Outcome::Nothing),
        Action::Quiet | Action::Read => {}
        Action::Close => return Ok(Outcome::Disconnected),
    }
    if matches!(action, Action::Send(_) | Action::SendRaw(_)) {
        return Ok(Outcome::Nothing);
    }
    Ok(client.read_or_close()?.map_or(Outcome::ClosedByServer, Outcome::One))
}

fn walk(
    client: &mut Client,
    scan: &[Word],
    on_page: &[Word],
    variables: &Variables,
) -> Result<Reply> {
    client.walk(
        |cursor| expand(scan, &with(variables, "cursor", cursor)),
        |client, page| {
            if !on_page.is_empty() && !page.is_empty() {
                let mut command = expand(on_page, variables)?;
                for item in page {
                    command.push(item.bytes()?.to_vec());
                }
                let reply = client.call(command)?;
                ensure!(!reply.is_error(), "after a page: {reply}");
            }
            Ok(())
        },
    )
}

fn with(variables: &Variables, name: &str, value: &[u8]) -> Variables {
    let mut variables = variables.clone();
    variables.insert(name.into(), value.into());
    variables
}

/// Shows each run of equal replies once, with its length.
fn runs(replies: &[Reply]) -> Vec<String> {
    let show = |run: &[Reply]| text::labelled(&format!("{} x ", run.len()), text::lines(&run[0]));
    replies.chunk_by(|a, b| a == b).flat_map(show).collect()
}
