//! Reads the tokens of the IR's text, one line at a time.

use std::fmt::Debug;
use std::str::{FromStr, Lines};

use itertools::Itertools;

use super::{escaped, keyword, named};

/// The first mistake in the text of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {cause}")]
pub struct ParseError {
    /// Counted from one.
    pub line: usize,
    /// In characters, counted from one.
    pub column: usize,
    /// What is wrong there.
    pub cause: String,
}

pub(super) type Parsed<T = ()> = Result<T, ParseError>;

/// A position in the text. Every token that it returns is a slice of the text, so an error can find the token's place.
pub(super) struct Cursor<'a> {
    text: &'a str,
    lines: Lines<'a>,
    /// What is left of the current line. It never starts with a space.
    pub rest: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, lines: text.lines(), rest: &text[..0] }
    }

    /// Moves to the next line that is neither blank nor a comment. Returns `false` at the end of the text.
    pub fn next_line(&mut self) -> Parsed<bool> {
        if !self.rest.is_empty() {
            return Err(self.expected("the end of the line"));
        }
        let line = self.lines.by_ref().map(str::trim).find(|it| !it.is_empty() && !it.starts_with("//"));
        self.rest = line.unwrap_or(&self.text[self.text.len()..]);
        Ok(line.is_some())
    }

    /// Removes the comment from the end of the line, and returns its text.
    pub fn comment(&mut self) -> Option<&'a str> {
        let (start, _) = unquoted(self.rest).find(|&(at, _)| self.rest[at..].starts_with("//"))?;
        let comment = self.rest[start + 2..].trim_start();
        self.rest = self.rest[..start].trim_end();
        Some(comment)
    }

    /// Takes the next `bytes` bytes as a token.
    pub fn advance(&mut self, bytes: usize) -> &'a str {
        let (token, rest) = self.rest.split_at(bytes);
        self.rest = rest.trim_start();
        token
    }

    /// Takes a run of letters, digits, underscores, quoted strings and the characters in `also`. It may be empty.
    pub fn token(&mut self, also: &str) -> &'a str {
        let end = unquoted(self.rest).find(|&(_, letter)| !is_word(letter) && !also.contains(letter));
        self.advance(end.map_or(self.rest.len(), |(at, _)| at))
    }

    /// Takes `phrase` if it comes next. Spaces part its tokens.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let rest = phrase.split(' ').try_fold(self.rest, |rest, token| {
            let rest = rest.strip_prefix(token)?;
            (!(token.ends_with(is_word) && rest.starts_with(is_word))).then(|| rest.trim_start())
        });
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    pub fn expect(&mut self, phrase: &str) -> Parsed {
        if self.eat(phrase) { Ok(()) } else { Err(self.expected(&format!("`{phrase}`"))) }
    }

    /// Takes `phrase`, then a word or a number that parses as `T`. An error calls it `what`.
    pub fn word<T: FromStr>(&mut self, phrase: &str, what: &str) -> Parsed<T> {
        self.expect(phrase)?;
        let token = self.token("");
        token.parse().map_err(|_| self.unexpected(token, what))
    }

    /// Takes `phrase`, then the [`keyword`] of one of `choices`.
    pub fn one_of<T: Copy + Debug, const N: usize>(&mut self, phrase: &str, choices: [T; N]) -> Parsed<T> {
        self.expect(phrase)?;
        let (token, all) = (self.token(""), || choices.iter().map(keyword).join(", "));
        named(token, choices).ok_or_else(|| self.unexpected(token, &format!("one of {}", all())))
    }

    /// The text that the quoted string `token` stands for.
    pub fn unquote(&self, token: &str) -> Parsed<String> {
        let inner = token.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        self.unescape(inner.ok_or_else(|| self.unexpected(token, "a quoted string"))?)
    }

    /// Undoes [`escaped`], and the escapes of a string's `Debug` form.
    pub fn unescape(&self, mut token: &str) -> Parsed<String> {
        let mut plain = String::new();
        while let Some(at) = token.find('\\') {
            let (letter, rest) = escape(&token[at + 1..])
                .ok_or_else(|| self.error(&token[at..], "this is not an escape of Rust's".into()))?;
            plain.extend(token[..at].chars().chain([letter]));
            token = rest;
        }
        Ok(plain + token)
    }

    /// The error that `what` should come next.
    pub fn expected(&self, what: &str) -> ParseError {
        self.unexpected(&self.rest[..0], what)
    }

    /// The error that `what` should stand where `token` does. For an empty token, it quotes what comes next.
    pub fn unexpected(&self, token: &str, what: &str) -> ParseError {
        let found = match token.split_whitespace().chain(self.rest.split_whitespace()).next() {
            Some(found) => format!("`{}`", escaped(found)),
            None => "the end of the line".into(),
        };
        self.error(token, format!("expected {what}, found {found}"))
    }

    /// The error that the name `token` has this problem.
    pub fn misnamed(&self, token: &str, problem: &str) -> ParseError {
        self.error(token, format!("`{}` {problem}", escaped(token)))
    }

    /// An error at the start of `token`.
    pub fn error(&self, token: &str, cause: String) -> ParseError {
        let before = &self.text[..token.as_ptr().addr() - self.text.as_ptr().addr()];
        let column = 1 + before.chars().rev().take_while(|&letter| letter != '\n').count();
        ParseError { line: 1 + before.matches('\n').count(), column, cause }
    }
}

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The characters of `text` that are outside its quoted strings, with their offsets.
fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    text.char_indices().filter(move |&(_, letter)| {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = is_quoted && letter == '\\' && !is_escaped;
        !is_quoted && letter != '"'
    })
}

/// Reads the escape that follows a backslash. Returns its character and the text after it.
fn escape(text: &str) -> Option<(char, &str)> {
    if let Some(code) = text.strip_prefix("u{") {
        let (code, rest) = code.split_once('}')?;
        return Some((char::from_u32(u32::from_str_radix(code, 16).ok()?)?, rest));
    }
    let escapes =
        [('n', '\n'), ('r', '\r'), ('t', '\t'), ('0', '\0'), ('\\', '\\'), ('"', '"'), ('\'', '\'')];
    escapes.into_iter().find_map(|(name, letter)| Some((letter, text.strip_prefix(name)?)))
}
