//! The commands and options that only Valkey has, compared with a Valkey among the peers.

use anyhow::{Context, Result, ensure};

use super::dice::{Dice, Hole};
use super::grammar::Template;
use crate::support::backend::{Backend, Deployment, Time};
use crate::support::client::Command;
use crate::support::redis::{Redis, valkey};
use crate::support::reply::Reply;
use crate::support::text;

const COMMANDS: usize = 4000;

/// Whether the order of the reply's items is left open, and a template.
const FORMS: &[(bool, &str)] = &[
    (false, "SET <lock> <token>"),
    (false, "DELIFEQ (<lock>|<lock>|fenced) <token>"),
    (false, "GEOADD places (<point> <place>){9}"),
    (true, "GEOSEARCH places BYPOLYGON <polygon> [WITHDIST] [WITHHASH]"),
    (false, "GEOSEARCH places BYPOLYGON <polygon> (ASC|DESC) [COUNT 3]"),
    (false, "GEOSEARCHSTORE fenced places BYPOLYGON <polygon>"),
    (true, "GEOSEARCH places (FROMLONLAT 1 1|BYRADIUS 1 m|BYPOLYGON (2|3|x) 1 1 2 2 1 2){2}"),
    (false, "ZSCAN fenced 0 [MATCH *1] NOSCORES"),
    (false, "SCRIPT (LOAD return|FLUSH|SHOW 63143b6f8007b98c53ca2149822777b3566f9241|SHOW x)"),
];

/// Rutile takes these only from a master.
const MASTER_FORMS: &[&str] =
    &["HSETEX <lock> (NX|XX) [FNX|FXX] [PXAT <at-ms>|KEEPTTL] FIELDS #(<token> <token>){2}"];

const HOLES: &[Hole] = &[
    ("lock", |dice| vec![dice.pick(&["lock:0", "lock:1"])]),
    ("token", |dice| vec![dice.pick(&["a", "7", ""])]),
    ("place", |dice| vec![dice.roll(1..=100).to_string().into()]),
    ("point", point),
    ("polygon", |dice| {
        let count = dice.roll(3..=7);
        [vec![count.to_string().into()], (0..count).flat_map(|_| point(dice)).collect()].concat()
    }),
];

/// Within some degrees of where the equator meets the prime meridian, which divide the coarsest cells.
fn point(dice: &mut Dice) -> Command {
    let degrees = |_| (dice.roll(0..=600_000) as f64 / 100_000.0 - 2.0).to_string().into();
    (0..2).map(degrees).collect()
}

/// Endless commands, for a Valkey that is being followed.
pub fn random_commands(seed: u64) -> Result<impl Iterator<Item = Command>> {
    let texts = FORMS.iter().map(|(_, text)| text).chain(MASTER_FORMS);
    let templates = texts.map(|text| Template::parse(text, HOLES)).collect::<Result<Vec<_>>>()?;
    let mut dice = Dice::new(seed);
    Ok(std::iter::repeat_with(move || dice.choose(&templates).generate(&mut dice)))
}

pub fn run(seed: u64) -> Result<()> {
    let valkey = Redis::start_program(valkey().context("no Valkey is among the peers")?, &[])?;
    let rutile = Backend::Embedded.start(Time::System, &[])?;
    let (mut reference, mut subject) = (valkey.connect(0)?, rutile.connect(0)?);
    let mut dice = Dice::new(seed);
    for _ in 0..COMMANDS {
        let (is_unordered, template) = *dice.choose(FORMS);
        let command = Template::parse(template, HOLES)?.generate(&mut dice);
        let comparable = |reply: Reply| if is_unordered { reply.sorted() } else { reply };
        let expected = comparable(reference.call(command.clone())?);
        let actual = comparable(subject.call(command.clone())?);
        // Valkey words its errors about missing options for one more shape than Redis does.
        let is_incomplete = |reply: &Reply| reply.to_string().contains("exactly one of");
        ensure!(
            expected == actual || (is_incomplete(&expected) && is_incomplete(&actual)),
            "> {}\n# Valkey:\n{expected}\n# under test:\n{actual}",
            text::command(&command)
        );
    }
    Ok(())
}
