//! Templates, which describe commands much as Redis's manual does.
//!
//! | form | makes |
//! |---|---|
//! | `WORD` | itself, now and then in lower case |
//! | `<name>` | what the hole of that name makes |
//! | `(a\|b)`, `[a\|b]` | one of the choices; in square brackets, nothing half of the time |
//! | `(a){3}` | `a`, one to three times |
//! | `#(a){3}` | the same, after the number of times |

use anyhow::{Context, Result, ensure};

use super::dice::{Dice, HOLES, Hole};
use crate::support::client::Command;

pub struct Template(Vec<Node>);

enum Node {
    Word(&'static str),
    Hole(Hole),
    Group { choices: Vec<Template>, is_optional: bool, most: usize, is_counted: bool },
}

impl Template {
    pub fn parse(text: &'static str, own_holes: &[Hole]) -> Result<Template> {
        let mut parser = Parser { rest: text, own_holes };
        let template = parser.sequence().with_context(|| format!("in the template {text}"))?;
        ensure!(parser.rest.is_empty(), "a stray bracket in the template {text}");
        Ok(template)
    }

    pub fn generate(&self, dice: &mut Dice) -> Command {
        let mut words = Command::new();
        for node in &self.0 {
            match node {
                Node::Word(word) if dice.percent(10) => words.push(word.to_lowercase().into()),
                Node::Word(word) => words.push(Vec::from(*word)),
                Node::Hole((_, fill)) => words.extend(fill(dice)),
                Node::Group { is_optional: true, .. } if dice.percent(50) => {}
                Node::Group { choices, most, is_counted, .. } => {
                    let times = dice.roll(1..=*most);
                    words.extend(is_counted.then(|| times.to_string().into()));
                    for _ in 0..times {
                        words.extend(dice.choose(choices).generate(dice));
                    }
                }
            }
        }
        words
    }
}

struct Parser<'a> {
    rest: &'static str,
    own_holes: &'a [Hole],
}

impl Parser<'_> {
    fn sequence(&mut self) -> Result<Template> {
        let mut nodes = Vec::new();
        loop {
            self.rest = self.rest.trim_start();
            if self.rest.is_empty() || self.rest.starts_with(['|', ')', ']']) {
                return Ok(Template(nodes));
            }
            nodes.push(self.node()?);
        }
    }

    fn node(&mut self) -> Result<Node> {
        if self.eat('<') {
            let name = self.take_until(&['>']);
            let hole = self.own_holes.iter().chain(HOLES).find(|(known, _)| *known == name);
            ensure!(self.eat('>'), "a > is missing");
            return Ok(Node::Hole(*hole.with_context(|| format!("no hole <{name}>"))?));
        }
        let is_counted = self.eat('#');
        let is_optional = self.eat('[');
        if !is_optional && !self.eat('(') {
            return Ok(Node::Word(self.take_until(&[' ', '|', ')', ']'])));
        }
        let mut choices = vec![self.sequence()?];
        while self.eat('|') {
            choices.push(self.sequence()?);
        }
        ensure!(self.eat(if is_optional { ']' } else { ')' }), "a bracket is not closed");
        let mut most = 1;
        if self.eat('{') {
            most = self.take_until(&['}']).parse()?;
            ensure!(self.eat('}'), "a }} is missing");
        }
        Ok(Node::Group { choices, is_optional, most, is_counted })
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.rest.strip_prefix(wanted).map(|rest| self.rest = rest).is_some()
    }

    fn take_until(&mut self, ends: &[char]) -> &'static str {
        let (taken, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}
