//! Writes JSON text as Redis does.

use super::number::Packing;
use super::walk::Event;

/// What goes between the parts of the text. The default is nothing.
#[derive(Clone, Copy, Default)]
pub struct Style<'a> {
    /// Once for each level, before each member and before the end of a container that has any.
    pub indent: &'a [u8],
    /// Before the indentation.
    pub newline: &'a [u8],
    /// After the colon.
    pub space: &'a [u8],
}

#[derive(Default)]
pub struct TextWriter<'a> {
    /// The caller may take the text away at any time.
    pub out: Vec<u8>,
    style: Style<'a>,
    depth: usize,
    has_members: bool,
    follows_name: bool,
    packing: Packing,
}

impl<'a> TextWriter<'a> {
    pub fn new(style: Style<'a>) -> Self {
        /// Most texts are short, and are then allocated once.
        const USUAL_BYTES: usize = 64;
        Self { out: Vec::with_capacity(USUAL_BYTES), style, ..Self::default() }
    }

    /// The most that the style can add to the next event.
    pub fn padding_bytes(&self) -> usize {
        let Style { indent, newline, space } = self.style;
        newline.len() + indent.len() * self.depth + space.len()
    }

    pub fn write(&mut self, event: Event) {
        if !matches!(event, Event::EndArray | Event::EndObject | Event::String { offset: 1.., .. })
        {
            self.separate();
        }
        match event {
            Event::Null => self.out.extend_from_slice(b"null"),
            Event::Bool(true) => self.out.extend_from_slice(b"true"),
            Event::Bool(false) => self.out.extend_from_slice(b"false"),
            Event::Number(number) => number.write(self.packing, &mut self.out),
            Event::String { bytes, offset, piece } => {
                self.out.extend((offset == 0).then_some(b'"'));
                escape(piece, &mut self.out);
                self.out.extend((offset + piece.len() as u64 == bytes).then_some(b'"'));
            }
            Event::Name(name) => {
                self.out.push(b'"');
                escape(name, &mut self.out);
                self.out.extend_from_slice(b"\":");
                self.out.extend_from_slice(self.style.space);
                self.follows_name = true;
            }
            Event::Array { packing, .. } => self.open(b'[', packing),
            Event::Object { .. } => self.open(b'{', Packing::Mixed),
            Event::EndArray => self.close(b']'),
            Event::EndObject => self.close(b'}'),
        }
    }

    fn separate(&mut self) {
        if !std::mem::take(&mut self.follows_name) && self.depth > 0 {
            self.out.extend(self.has_members.then_some(b','));
            self.has_members = true;
            self.break_line();
        }
    }

    fn open(&mut self, bracket: u8, packing: Packing) {
        self.out.push(bracket);
        self.depth += 1;
        (self.has_members, self.packing) = (false, packing);
    }

    fn close(&mut self, bracket: u8) {
        self.depth -= 1;
        if self.has_members {
            self.break_line();
        }
        self.out.push(bracket);
        (self.has_members, self.packing) = (true, Packing::Mixed);
    }

    fn break_line(&mut self) {
        if !self.style.newline.is_empty() {
            self.out.extend_from_slice(self.style.newline);
        }
        if !self.style.indent.is_empty() {
            (0..self.depth).for_each(|_| self.out.extend_from_slice(self.style.indent));
        }
    }
}

/// It works byte by byte, so a piece of a string may end inside a character.
fn escape(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = text.iter().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
        out.extend_from_slice(&text[..at]);
        out.push(b'\\');
        match text[at] {
            byte @ (b'"' | b'\\') => out.push(byte),
            0x08 => out.push(b'b'),
            0x0c => out.push(b'f'),
            b'\n' => out.push(b'n'),
            b'\r' => out.push(b'r'),
            b'\t' => out.push(b't'),
            byte => out.extend_from_slice(format!("u{byte:04x}").as_bytes()),
        }
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
}
