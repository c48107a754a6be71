//! Splits an inline command into arguments, with the quoting that Redis accepts.

/// Returns `None` when the quotes do not balance.
pub fn split(mut line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut args = Vec::new();
    while let Some(start) = line.iter().position(|&byte| !is_space(byte)) {
        let mut arg = Vec::new();
        line = word(&line[start..], &mut arg)?;
        args.push(arg);
    }
    Some(args)
}

fn word<'a>(mut rest: &'a [u8], arg: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        match rest {
            [] | [b' ' | b'\t' | b'\r' | b'\n', ..] => return Some(rest),
            [quote @ (b'"' | b'\''), tail @ ..] => {
                let after = quoted(tail, *quote, arg)?;
                return after.first().is_none_or(|&byte| is_space(byte)).then_some(after);
            }
            [byte, tail @ ..] => {
                arg.push(*byte);
                rest = tail;
            }
        }
    }
}

fn quoted<'a>(mut rest: &'a [u8], quote: u8, arg: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, tail) = match (quote, rest) {
            (_, []) => return None,
            (_, [byte, tail @ ..]) if *byte == quote => return Some(tail),
            (b'"', [b'\\', b'x', high, low, tail @ ..])
                if let Some(byte) = hex_byte(*high, *low) =>
            {
                (byte, tail)
            }
            (b'"', [b'\\', escaped, tail @ ..]) => (unescape(*escaped), tail),
            (b'\'', [b'\\', b'\'', tail @ ..]) => (b'\'', tail),
            (_, [byte, tail @ ..]) => (*byte, tail),
        };
        arg.push(byte);
        rest = tail;
    }
}

fn hex_byte(high: u8, low: u8) -> Option<u8> {
    let mut byte = [0];
    hex::decode_to_slice([high, low], &mut byte).ok().map(|()| byte[0])
}

fn unescape(byte: u8) -> u8 {
    match byte {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}

/// C's `isspace`, which unlike Rust's includes the vertical tab.
fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}
