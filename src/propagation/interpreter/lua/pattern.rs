//! A matcher for Lua patterns. Lua's native matcher backtracks in C, where no timeout can stop it.

use std::ops::Range;

use mlua::{Error, Result};

use super::CallTimer;

/// The recursion limit. Each capture and each repetition in a pattern uses one level.
const MAX_DEPTH: usize = 200;
const STEPS_BETWEEN_CHECKS: usize = 1 << 16;

#[derive(Clone)]
pub(super) enum PatternCapture {
    Open(usize),
    Text(Range<usize>),
    Position(usize),
}

/// How the `pattern` argument of [`find_first_match`] is interpreted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MatchMode {
    Literal,
    Pattern,
}

/// The range and captures of the first match at or after `start_offset`.
pub(super) fn find_first_match(
    text: &[u8],
    pattern: &[u8],
    start_offset: usize,
    mode: MatchMode,
    deadline: &CallTimer,
) -> Result<Option<(Range<usize>, Vec<PatternCapture>)>> {
    let mut matcher = PatternMatcher {
        text,
        captures: Vec::new(),
        step_count: 0,
        deadline,
    };
    let anchored = pattern
        .strip_prefix(b"^")
        .filter(|_| mode == MatchMode::Pattern);
    for start in start_offset..=if anchored.is_some() {
        start_offset
    } else {
        text.len()
    } {
        let end = match mode {
            MatchMode::Literal => matcher.match_literal(start, pattern)?,
            MatchMode::Pattern => matcher.match_pattern(start, anchored.unwrap_or(pattern), 0)?,
        };
        if let Some(end) = end {
            if matcher
                .captures
                .iter()
                .any(|capture| matches!(capture, PatternCapture::Open(_)))
            {
                return Err(build_malformed_pattern_error());
            }
            return Ok(Some((start..end, matcher.captures)));
        }
    }
    Ok(None)
}

fn build_malformed_pattern_error() -> Error {
    Error::runtime("malformed Lua pattern")
}

struct PatternMatcher<'a> {
    text: &'a [u8],
    captures: Vec<PatternCapture>,
    step_count: usize,
    deadline: &'a CallTimer,
}

impl PatternMatcher<'_> {
    fn record_steps(&mut self, steps: usize) -> Result<()> {
        self.step_count += steps + 1;
        if self.step_count >= STEPS_BETWEEN_CHECKS {
            self.step_count = 0;
            self.deadline.check_timeout()?;
        }
        Ok(())
    }

    fn match_literal(&mut self, offset: usize, expected: &[u8]) -> Result<Option<usize>> {
        self.record_steps(expected.len())?;
        Ok(self.text[offset..]
            .starts_with(expected)
            .then_some(offset + expected.len()))
    }

    fn match_class(&mut self, class: &[u8], offset: usize) -> Result<bool> {
        self.record_steps(class.len())?;
        Ok(self
            .text
            .get(offset)
            .is_some_and(|byte| is_in_class(class, *byte)))
    }

    /// The end offset of the match of `pattern` that starts at `offset`, if there is one.
    fn match_pattern(
        &mut self,
        mut offset: usize,
        mut pattern: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        if depth > MAX_DEPTH {
            return Err(Error::runtime("pattern too complex"));
        }
        loop {
            let (end, remainder) = match pattern {
                [] => return Ok(Some(offset)),
                [b'$'] => return Ok((offset == self.text.len()).then_some(offset)),
                [b'(', b')', remainder @ ..] => {
                    return self.open_capture(
                        PatternCapture::Position(offset),
                        offset,
                        remainder,
                        depth,
                    );
                }
                [b'(', remainder @ ..] => {
                    return self.open_capture(
                        PatternCapture::Open(offset),
                        offset,
                        remainder,
                        depth,
                    );
                }
                [b')', remainder @ ..] => return self.close_capture(offset, remainder, depth),
                [b'%', b'b', open, close, remainder @ ..] => {
                    (self.match_balanced_pair(offset, *open, *close)?, remainder)
                }
                [b'%', b'f', set @ ..] => {
                    let (set, remainder) = split_class(set)?;
                    self.record_steps(set.len())?;
                    let is_member = |offset: Option<usize>| {
                        is_in_class(
                            set,
                            offset
                                .and_then(|offset| self.text.get(offset))
                                .map_or(0, |b| *b),
                        )
                    };
                    (
                        (!is_member(offset.checked_sub(1)) && is_member(Some(offset)))
                            .then_some(offset),
                        remainder,
                    )
                }
                [b'%', digit @ b'1'..=b'9', remainder @ ..] => {
                    match self.captures.get(usize::from(digit - b'1')).cloned() {
                        Some(PatternCapture::Text(range)) => (
                            self.match_literal(offset, &{ self.text }[range])?,
                            remainder,
                        ),
                        Some(PatternCapture::Position(_)) => (None, remainder),
                        _ => return Err(build_malformed_pattern_error()),
                    }
                }
                _ => match split_class(pattern)? {
                    (class, [quantifier @ (b'*' | b'+' | b'-' | b'?'), remainder @ ..]) => {
                        return self.match_repetition(offset, class, *quantifier, remainder, depth);
                    }
                    (class, remainder) => (
                        self.match_class(class, offset)?.then_some(offset + 1),
                        remainder,
                    ),
                },
            };
            let Some(end) = end else { return Ok(None) };
            offset = end;
            pattern = remainder;
        }
    }

    fn match_repetition(
        &mut self,
        offset: usize,
        class: &[u8],
        quantifier: u8,
        remainder: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        let mut end = offset;
        if quantifier == b'-' {
            loop {
                let match_end = self.match_pattern(end, remainder, depth + 1)?;
                if match_end.is_some() || !self.match_class(class, end)? {
                    return Ok(match_end);
                }
                end += 1;
            }
        }
        while (quantifier != b'?' || end == offset) && self.match_class(class, end)? {
            end += 1;
        }
        for end in (offset + usize::from(quantifier == b'+')..=end).rev() {
            if let Some(match_end) = self.match_pattern(end, remainder, depth + 1)? {
                return Ok(Some(match_end));
            }
        }
        Ok(None)
    }

    fn open_capture(
        &mut self,
        capture: PatternCapture,
        offset: usize,
        remainder: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        self.captures.push(capture);
        let match_end = self.match_pattern(offset, remainder, depth + 1)?;
        if match_end.is_none() {
            self.captures.pop();
        }
        Ok(match_end)
    }

    fn close_capture(
        &mut self,
        offset: usize,
        remainder: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        let innermost = self
            .captures
            .iter()
            .enumerate()
            .rev()
            .find_map(|(index, capture)| match capture {
                PatternCapture::Open(start) => Some((index, *start)),
                _ => None,
            });
        let (index, start) = innermost.ok_or_else(build_malformed_pattern_error)?;
        self.captures[index] = PatternCapture::Text(start..offset);
        let match_end = self.match_pattern(offset, remainder, depth + 1)?;
        if match_end.is_none() {
            self.captures[index] = PatternCapture::Open(start);
        }
        Ok(match_end)
    }

    fn match_balanced_pair(&mut self, offset: usize, open: u8, close: u8) -> Result<Option<usize>> {
        self.record_steps(0)?;
        if self.text.get(offset) != Some(&open) {
            return Ok(None);
        }
        let mut level = 1;
        let length = self.text[offset + 1..].iter().position(|byte| {
            level += if *byte == close {
                -1
            } else {
                i64::from(*byte == open)
            };
            level == 0
        });
        self.record_steps(length.unwrap_or(self.text.len()))?;
        Ok(length.map(|length| offset + length + 2))
    }
}

/// Splits `pattern` after its first character class: a literal, `.`, `%x` or a set.
fn split_class(pattern: &[u8]) -> Result<(&[u8], &[u8])> {
    let mut length = match pattern {
        [b'%', ..] | [b'[', b'^', ..] => 2,
        _ => 1,
    };
    if pattern.first() == Some(&b'[') {
        // The first byte of a set never closes it, so a set can start with `]`.
        loop {
            length += if pattern.get(length) == Some(&b'%') {
                2
            } else {
                1
            };
            if *pattern
                .get(length)
                .ok_or_else(build_malformed_pattern_error)?
                == b']'
            {
                length += 1;
                break;
            }
        }
    }
    pattern
        .split_at_checked(length)
        .ok_or_else(build_malformed_pattern_error)
}

fn is_in_class(class: &[u8], byte: u8) -> bool {
    match class {
        [b'.'] => true,
        [b'%', name] => is_in_named_class(*name, byte),
        [b'[', b'^', set @ .., b']'] => !is_in_set(set, byte),
        [b'[', set @ .., b']'] => is_in_set(set, byte),
        literal => literal == [byte],
    }
}

fn is_in_set(mut set: &[u8], byte: u8) -> bool {
    loop {
        let (match_end, remainder) = match set {
            [] => return false,
            [b'%', name, remainder @ ..] => (is_in_named_class(*name, byte), remainder),
            [low, b'-', high, remainder @ ..] => ((*low..=*high).contains(&byte), remainder),
            [member, remainder @ ..] => (*member == byte, remainder),
        };
        if match_end {
            return true;
        }
        set = remainder;
    }
}

fn is_in_named_class(name: u8, byte: u8) -> bool {
    let is_member = match name.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => byte.is_ascii_whitespace() || byte == 0x0b,
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return name == byte,
    };
    is_member == name.is_ascii_lowercase()
}
