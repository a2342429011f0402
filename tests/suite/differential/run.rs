//! One seed's run: rounds of random activity, each ending in a comparison of all data.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::check::{Check, on_key};
use super::dice::Dice;
use super::families::{Family, Form, Kind};
use super::grammar::Template;
use super::pair::{Call, Pair, Who};
use crate::support::backend::Backend;
use crate::support::client::{Command, words};
use crate::support::text;

const ROUNDS: usize = 10;
const TURNS_PER_ROUND: usize = 120;
const ROUNDS_PER_RESTART: usize = 5;
const DATABASES: usize = 16;

pub fn run(pair: &mut Pair, seed: u64) -> Result<()> {
    let (dice, forms) = (Dice::among(pair.families, seed), forms(pair.families)?);
    let mut run = Run { pair, dice, forms, menu: Vec::new() };
    let Err(error) = run.all_rounds() else { return Ok(()) };
    let name = format!("{}-seed-{seed}.txt", pair.backend.name());
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, pair.history.whole())?;
    Err(anyhow!(
        "SEED={seed} failed. Its commands are in {}; the last were:\n{}\n{error:#}",
        path.display(),
        pair.history.recent(),
    ))
}

pub fn forms(families: &'static [Family]) -> Result<Vec<(&'static Form, Template)>> {
    let mut forms = Vec::new();
    for family in families {
        for form in family.forms {
            forms.push((form, Template::parse(form.template, family.holes)?));
        }
    }
    Ok(forms)
}

struct Run<'a> {
    pair: &'a mut Pair,
    dice: Dice,
    forms: Vec<(&'static Form, Template)>,
    /// Indexes into `forms`, each as often as its weight.
    menu: Vec<usize>,
}

impl Run<'_> {
    fn all_rounds(&mut self) -> Result<()> {
        // Loading its own dump would change Redis's encodings.
        let restarts = self.pair.backend != Backend::Redis;
        for round in 1..=ROUNDS {
            self.draw_menu();
            for _ in 0..TURNS_PER_ROUND {
                self.turn()?;
            }
            audit(self.pair).context("comparing all data")?;
            if restarts && round % ROUNDS_PER_RESTART == 0 {
                self.pair.restart_subject()?;
                audit(self.pair).context("comparing all data after a restart")?;
            }
        }
        self.pair.subject.stop_and_check()
    }

    /// Each round goes without some forms. With all of them always in play, deletions would
    /// keep every collection small and young.
    fn draw_menu(&mut self) {
        self.menu.clear();
        for (index, (form, _)) in self.forms.iter().enumerate() {
            if self.dice.percent(65) {
                self.menu.extend([index].repeat(form.weight));
            }
        }
    }

    fn turn(&mut self) -> Result<()> {
        let (who, other) = *self.dice.choose(&[(Who::Alice, Who::Bob), (Who::Bob, Who::Alice)]);
        match self.dice.roll(1..=100) {
            1..=55 => self.single(who),
            56..=75 => {
                let calls = self.calls(20);
                self.pair.send(who, &calls).map(drop)
            }
            76..=95 => self.transaction(who, other),
            96..=99 => {
                let command = vec!["HELLO".into(), self.dice.pick(&["2", "3"])];
                // The reply names the server and the connection, so only its form must agree.
                let check = Check::forgiving(|case| {
                    std::mem::discriminant(case.expected) == std::mem::discriminant(case.actual)
                });
                self.pair.send(who, &[Call { command, check }]).map(drop)
            }
            _ => self.pair.send(who, &[Call::exact("RESET")]).map(drop),
        }
    }

    fn single(&mut self, who: Who) -> Result<()> {
        match self.draw() {
            (Kind::Call(check), command) => {
                let calls = Call::escorted(self.maybe_spoil(command), check);
                self.pair.send(who, &calls).map(drop)
            }
            (Kind::Walk { cursor_at, width }, command) => {
                self.pair.walk(who, &command, cursor_at, width)
            }
        }
    }

    fn transaction(&mut self, who: Who, other: Who) -> Result<()> {
        // A module's write fails a WATCH even if it changes nothing, and Rutile's does not.
        if self.dice.percent(60) && !self.pair.has_modules {
            let command = Template::parse("WATCH (<key>){4}", &[])?.generate(&mut self.dice);
            self.pair.send(who, &[Call { command, check: Check::EXACT }])?;
            for _ in 0..self.dice.roll(0..=4) {
                let meddler = *self.dice.choose(&[other, other, who]);
                self.single(meddler)?;
            }
        }
        let mut calls = vec![Call::exact("MULTI")];
        calls.extend(self.calls(6));
        if self.dice.percent(10) {
            let misplaced = ["MULTI", "WATCH key", "UNWATCH", "NOSUCHCOMMAND a"];
            calls.push(Call::exact(self.dice.choose::<&str>(&misplaced)));
        }
        if self.dice.percent(50) {
            self.pair.send(who, &std::mem::take(&mut calls))?;
            self.single(other)?;
        }
        calls.push(Call::exact(if self.dice.percent(90) { "EXEC" } else { "DISCARD" }));
        self.pair.send(who, &calls).map(drop)
    }

    fn draw(&mut self) -> (Kind, Command) {
        let (form, template) = &self.forms[*self.dice.choose(&self.menu)];
        (form.kind, template.generate(&mut self.dice))
    }

    /// Up to `most` commands that can be pipelined or queued, which a walk cannot.
    fn calls(&mut self, most: usize) -> Vec<Call> {
        let mut calls = Vec::new();
        for _ in 0..self.dice.roll(1..=most) {
            if let (Kind::Call(check), command) = self.draw() {
                calls.extend(Call::escorted(self.maybe_spoil(command), check));
            }
        }
        calls
    }

    /// Makes wrong arities and bad options. No junk is a valid number and no word changes its
    /// place, so this cannot make a short expiry time or a huge offset by accident.
    fn maybe_spoil(&mut self, mut command: Command) -> Command {
        if self.dice.percent(92) {
            return command;
        }
        let junk = self.dice.pick(&["junk", "", "1.5", "NX", "99999999999999999999"]);
        let at = self.dice.roll(1..=command.len());
        match command.get_mut(at) {
            None => command.push(junk),
            Some(word) if self.dice.percent(60) => *word = junk,
            Some(_) => command.truncate(at),
        }
        command
    }
}

/// Compares every key of every database: its type, expiry, encoding and contents.
pub fn audit(pair: &mut Pair) -> Result<()> {
    for db in 0..DATABASES {
        audit_database(pair, db).with_context(|| format!("database {db}"))?;
    }
    Ok(())
}

fn audit_database(pair: &mut Pair, db: usize) -> Result<()> {
    let all_keys = Call { command: words("KEYS *"), check: Check::UNORDERED };
    let calls = [Call::exact(&format!("SELECT {db}")), Call::exact("DBSIZE"), all_keys];
    let keys = pair.send(Who::Auditor, &calls)?.sorted();
    pair.walk(Who::Auditor, &words("SCAN 0"), 1, 1)?;
    for key in keys.items()? {
        let key = key.bytes()?;
        let call = |command, check| Call { command: on_key(command, key), check };
        let calls = [
            call("PEXPIRETIME", Check::MILLISECONDS),
            call("OBJECT ENCODING", Check::ENCODING),
            call("TYPE", Check::EXACT),
        ];
        let type_name = pair.send(Who::Auditor, &calls)?;
        let mut types = pair.families.iter().filter_map(|family| family.data_type.as_ref());
        let data_type = types.find(|data_type| type_name.is_status(data_type.name));
        (data_type.with_context(|| format!("no family audits a {type_name}"))?.audit)(pair, key)
            .with_context(|| format!("key {}", text::command(&[key.to_vec()])))?;
    }
    Ok(())
}
