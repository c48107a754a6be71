//! What happened in a run, line by line. It is kept only on request, since that takes time.

use std::{cell::RefCell, fmt, rc::Rc, time::Duration};

#[derive(Clone, Default)]
pub struct Trace(Option<Rc<RefCell<Vec<String>>>>);

impl Trace {
    pub fn kept() -> Self {
        Self(Some(Rc::default()))
    }

    pub fn note(&self, now: Duration, line: fmt::Arguments) {
        if let Some(lines) = &self.0 {
            lines.borrow_mut().push(format!("{:10.3} ms  {line}", now.as_secs_f64() * 1000.0));
        }
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.as_ref().map(|lines| lines.borrow().clone()).unwrap_or_default()
    }
}

/// Bytes on one line, with `¶` for CRLF and with long runs cut short.
pub struct Shown<'a>(pub &'a [u8]);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const LONGEST: usize = 100;
        if self.0.is_empty() {
            return out.write_str("EOF");
        }
        for line in self.0.split_inclusive(|&byte| byte == b'\n') {
            let (text, end) = line.strip_suffix(b"\r\n").map_or((line, ""), |text| (text, "¶"));
            write!(
                out,
                "{}",
                String::from_utf8_lossy(&text[..text.len().min(LONGEST)]).escape_debug()
            )?;
            if text.len() > LONGEST {
                write!(out, "…({} bytes)", text.len())?;
            }
            out.write_str(end)?;
        }
        Ok(())
    }
}
