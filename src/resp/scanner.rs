//! Finds where replies end, in constant memory, however deep or large they are.

use super::plain_length;

/// The bytes are not RESP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Garbled;

#[derive(Debug, Default)]
pub struct ReplyScanner {
    /// Values that the current frame still lacks; 0 between frames.
    missing: u64,
    /// Values seen in the current frame, or in the one that just ended.
    values: u64,
    step: Step,
}

#[derive(Debug, Default, Clone, Copy)]
enum Step {
    #[default]
    Kind,
    /// Only CRLF ends it, since a script's error can hold a bare line feed.
    Text {
        after_cr: bool,
    },
    Number {
        kind: u8,
        number: u64,
        nil: bool,
    },
    Payload(u64),
}

impl ReplyScanner {
    /// Takes the next bytes of the stream, and returns how many of them end the current frame.
    /// With `None`, all of them belong to it and more are needed.
    #[inline]
    pub fn scan(&mut self, input: &[u8]) -> Result<Option<usize>, Garbled> {
        if self.missing == 0 {
            if let Some(length) = flat_frame(input) {
                self.values = 1;
                return Ok(Some(length));
            }
            (self.missing, self.values) = (1, 0);
        }
        self.scan_values(input)
    }

    /// Makes the next frame end with its first line, so that an array's elements come as frames.
    pub fn stop_after_header(&mut self) {
        (self.missing, self.values, self.step) = (1, 0, Step::Text { after_cr: false });
    }

    /// How many values the frame holds at any depth, apart from itself.
    pub fn elements(&self) -> u64 {
        self.values.saturating_sub(1)
    }

    /// How many of the next bytes are inside a string, and so need not be scanned.
    #[inline]
    pub fn skippable(&self) -> usize {
        if let Step::Payload(left) = self.step { left.saturating_sub(2) as usize } else { 0 }
    }

    pub fn skip(&mut self, length: usize) {
        if let Step::Payload(left) = &mut self.step {
            *left -= length as u64;
        }
    }

    fn scan_values(&mut self, input: &[u8]) -> Result<Option<usize>, Garbled> {
        let mut at = 0;
        while self.missing > 0 {
            let rest = &input[at..];
            let Some(&byte) = rest.first() else { return Ok(None) };
            at += match &mut self.step {
                Step::Kind => {
                    self.values += 1;
                    if let Some(length) = flat_frame(rest) {
                        self.missing -= 1;
                        length
                    } else {
                        self.step = Step::after(byte)?;
                        1
                    }
                }
                Step::Text { after_cr: true } if byte == b'\n' => {
                    self.end_value();
                    1
                }
                Step::Text { after_cr } => {
                    let cr = memchr::memchr(b'\r', rest);
                    *after_cr = cr.is_some();
                    cr.map_or(rest.len(), |cr| cr + 1)
                }
                Step::Number { kind, number, nil } => {
                    match byte {
                        b'0'..=b'9' if *number < 1 << 48 => {
                            *number = *number * 10 + u64::from(byte - b'0');
                        }
                        b'-' => *nil = true,
                        b'\r' => {}
                        b'\n' if *nil => self.end_value(),
                        b'\n' => {
                            let (kind, number) = (*kind, *number);
                            self.open(kind, number);
                        }
                        _ => return Err(Garbled),
                    }
                    1
                }
                Step::Payload(left) => {
                    let taken = (*left).min(rest.len() as u64);
                    *left -= taken;
                    if *left == 0 {
                        self.end_value();
                    }
                    taken as usize
                }
            };
        }
        Ok(Some(at))
    }

    fn open(&mut self, kind: u8, number: u64) {
        let children = match kind {
            b'$' | b'=' | b'!' => return self.step = Step::Payload(number + 2),
            b'%' => number * 2,
            // Attributes, and pushes inside an array, come on top of the value that is due.
            b'|' => number * 2 + 1,
            b'>' if self.values > 1 => number + 1,
            _ => number,
        };
        self.missing = self.missing.saturating_add(children);
        self.end_value();
    }

    fn end_value(&mut self) {
        self.missing -= 1;
        self.step = Step::Kind;
    }
}

impl Step {
    fn after(kind: u8) -> Result<Self, Garbled> {
        match kind {
            b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => Ok(Self::Text { after_cr: false }),
            b'$' | b'=' | b'!' | b'*' | b'~' | b'%' | b'|' | b'>' => {
                Ok(Self::Number { kind, number: 0, nil: false })
            }
            _ => Err(Garbled),
        }
    }
}

/// The length of the string, integer or nil at the start of `input`, if all of it is there. These
/// make up most traffic. `None` says nothing: [`ReplyScanner`] reads every frame.
#[inline(always)]
pub fn flat_frame(input: &[u8]) -> Option<usize> {
    match input {
        [b'+', b'O', b'K', b'\r', b'\n', ..] | [b'$', b'-', b'1', b'\r', b'\n', ..] => Some(5),
        [b'$', ..] => {
            let (length, payload) = plain_length(input, 1)?;
            Some(payload + length + 2).filter(|&end| end <= input.len())
        }
        [b':' | b'_', ..] => {
            input.iter().take(24).position(|&byte| byte == b'\n').map(|end| end + 1)
        }
        _ => None,
    }
}
