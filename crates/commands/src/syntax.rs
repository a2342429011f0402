//! Reads the `syntax` of a table entry into the tree of arguments that COMMAND DOCS gives.
//!
//! | notation | means |
//! |---|---|
//! | `NX` | a keyword, which becomes the token of a value or choice that follows it |
//! | `seconds` | a value, or a key if it is one of `KEY_NAMES` |
//! | `[a b]`, `[a \| b]` | an optional part |
//! | `<a \| b>` | a choice |
//! | `a b [a b ...]` | one or more times |

use std::iter::Peekable;

const KEY_NAMES: &[&str] =
    &["key", "key1", "key2", "newkey", "source", "destination", "src", "dst"];

#[derive(Debug, PartialEq)]
pub enum Kind {
    /// Nothing but its token.
    Keyword,
    Key,
    Value,
    OneOf(Vec<Argument>),
    Block(Vec<Argument>),
}

#[derive(Debug, PartialEq)]
pub struct Argument {
    pub name: String,
    pub kind: Kind,
    /// The keyword that comes first.
    pub token: Option<&'static str>,
    pub optional: bool,
    pub multiple: bool,
    /// The token is repeated too.
    pub multiple_token: bool,
}

impl Argument {
    fn new(name: String, kind: Kind) -> Self {
        Self { name, kind, token: None, optional: false, multiple: false, multiple_token: false }
    }

    fn word(word: &'static str) -> Self {
        let name = word.to_lowercase();
        if name != word {
            return Self { token: Some(word), ..Self::new(name, Kind::Keyword) };
        }
        Self::new(name, if KEY_NAMES.contains(&word) { Kind::Key } else { Kind::Value })
    }

    /// Several arguments as one, named after them. A single one stays as it is.
    fn group(mut parts: Vec<Self>, joint: &str, kind: fn(Vec<Self>) -> Kind) -> Option<Self> {
        if parts.len() < 2 {
            return parts.pop();
        }
        let names: Vec<_> = parts.iter().map(|part| part.token.unwrap_or(&part.name)).collect();
        Some(Self::new(names.join(joint).to_lowercase(), kind(parts)))
    }

    fn block(parts: Vec<Self>) -> Option<Self> {
        Self::group(attach_tokens(parts), "-", Kind::Block)
    }

    pub fn children(&self) -> &[Self] {
        match &self.kind {
            Kind::OneOf(children) | Kind::Block(children) => children,
            Kind::Keyword | Kind::Key | Kind::Value => &[],
        }
    }
}

/// The arguments of a command, or nothing if `syntax` is malformed.
pub fn parse(syntax: &'static str) -> Option<Vec<Argument>> {
    let mut lexemes = lexemes(syntax).peekable();
    let arguments = sequence(&mut lexemes)?;
    lexemes.next().is_none().then(|| attach_tokens(arguments))
}

fn lexemes(syntax: &'static str) -> impl Iterator<Item = &'static str> {
    const MARKS: [char; 5] = ['[', ']', '<', '>', '|'];
    let pieces = syntax.split_whitespace().flat_map(|word| word.split_inclusive(MARKS));
    pieces
        .flat_map(|piece| <[_; 2]>::from(piece.split_at(piece.trim_end_matches(MARKS).len())))
        .filter(|lexeme| !lexeme.is_empty())
}

/// Reads up to the end of the text, or of the enclosing group or choice.
fn sequence(lexemes: &mut Peekable<impl Iterator<Item = &'static str>>) -> Option<Vec<Argument>> {
    let mut arguments = Vec::new();
    while let Some(lexeme) = lexemes.next_if(|next| !matches!(*next, "]" | ">" | "|" | "...")) {
        let close = match lexeme {
            "[" => "]",
            "<" => ">",
            word => {
                arguments.push(Argument::word(word));
                continue;
            }
        };
        let first = sequence(lexemes)?;
        let argument = if close == "]" && lexemes.next_if_eq(&"...").is_some() {
            arguments.ends_with(&first).then_some(())?;
            arguments.truncate(arguments.len() - first.len());
            let once = Argument::block(first)?;
            let multiple_token = once.token.is_some() && once.kind != Kind::Keyword;
            Argument { multiple: true, multiple_token, ..once }
        } else {
            let mut choices = vec![Argument::block(first)?];
            while lexemes.next_if_eq(&"|").is_some() {
                choices.push(Argument::block(sequence(lexemes)?)?);
            }
            Argument { optional: close == "]", ..Argument::group(choices, "-or-", Kind::OneOf)? }
        };
        lexemes.next_if_eq(&close)?;
        arguments.push(argument);
    }
    Some(arguments)
}

/// Makes each keyword the token of the argument after it, where neither can stand alone.
fn attach_tokens(arguments: Vec<Argument>) -> Vec<Argument> {
    let mut attached: Vec<Argument> = Vec::new();
    for mut argument in arguments {
        if argument.token.is_none() && !argument.optional {
            let keyword = attached.pop_if(|last| last.kind == Kind::Keyword && !last.optional);
            argument.token = keyword.and_then(|keyword| keyword.token);
        }
        attached.push(argument);
    }
    attached
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(arguments: &[Argument], joint: &str) -> String {
        let outlines = arguments.iter().map(|argument| {
            let body = match &argument.kind {
                Kind::Keyword => String::new(),
                Kind::Key => format!("@{}", argument.name),
                Kind::Value => argument.name.clone(),
                Kind::OneOf(choices) => format!("({})", outline(choices, "|")),
                Kind::Block(parts) => format!("({})", outline(parts, " ")),
            };
            let marks = [
                (argument.optional, '?'),
                (argument.multiple, '+'),
                (argument.multiple_token, '!'),
            ];
            let marks: String = marks.iter().filter(|(on, _)| *on).map(|(_, mark)| mark).collect();
            let token = argument.token.map(|token| format!("{token}:")).unwrap_or_default();
            format!("{token}{body}{marks}")
        });
        outlines.collect::<Vec<_>>().join(joint)
    }

    #[test]
    fn each_notation_gives_its_tree() {
        for (syntax, tree) in [
            ("key [GET] value [EX seconds | KEEPTTL]", "@key GET:? value (EX:seconds|KEEPTTL:)?"),
            ("key value [key value ...]", "(@key value)+"),
            ("[count [WITHVALUES]]", "(count WITHVALUES:?)?"),
            ("[WEIGHTS weight [weight ...]]", "WEIGHTS:weight?+"),
            ("[GET pattern [GET pattern ...]]", "GET:pattern?+!"),
            ("[LIMIT offset count] BY <MIN|MAX>", "(LIMIT:offset count)? BY:(MIN:|MAX:)"),
        ] {
            assert_eq!(outline(&parse(syntax).unwrap(), " "), tree);
        }
    }

    #[test]
    fn a_malformed_syntax_is_refused() {
        for syntax in ["[a", "a]", "<a]", "[]", "[a |]", "a | b", "a ...", "a [b ...]", "[...]"] {
            assert_eq!(parse(syntax), None, "{syntax}");
        }
    }
}
