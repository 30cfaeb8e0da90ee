//! The script format, which docs/reference/faults.md describes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use uhca_pages::faults::PacketFaults;

use super::step::Step;
use crate::words::{self, PortName};

const MAGIC: &str = "uhca-script";
const VERSION: &str = "1";
const MAX_BYTES: u64 = 16 << 20;

/// Each step with the number of its line.
pub type Steps<C> = Vec<(usize, Step<C>)>;
/// Reads the words of a line that has none of the steps below.
type ReadCommand<C> = fn(&[&str]) -> Result<C>;

pub fn read<C>(path: &Path, command: ReadCommand<C>) -> Result<Steps<C>> {
    let mut bytes = Vec::new();
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => Box::new(File::open(path)?),
    };
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "a script may have at most 16 MiB");
    parse(&bytes, command)
}

fn parse<C>(bytes: &[u8], command: ReadCommand<C>) -> Result<Steps<C>> {
    // A byte order mark overrides UTF-8. Only comments can hold more than ASCII, so bytes of an
    // unknown encoding do no harm there, and make an error elsewhere.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!text.contains('\0'), "it holds NUL bytes; save it as UTF-8 text");
    let text = text.replace("\r\n", "\n");
    let mut lines = (1..).zip(text.split(['\n', '\r'])).filter_map(|(number, line)| {
        let code = line.trim_start_matches('\u{feff}').split('#').next()?;
        let words: Vec<_> = code.split_whitespace().collect();
        (!words.is_empty()).then_some((number, words))
    });
    let (number, header) = lines.next().unwrap_or((1, Vec::new()));
    match header[..] {
        [magic, version] if magic.eq_ignore_ascii_case(MAGIC) => ensure!(
            version == VERSION,
            "line {number}: this release reads scripts of version {VERSION}, not {version:?}"
        ),
        _ => bail!("line {number}: a script starts with the line `{MAGIC} {VERSION}`"),
    }
    let mut held = BTreeSet::new();
    lines
        .map(|(number, words)| {
            let step = step(&words, command).and_then(|step| track_holds(&mut held, step));
            Ok((number, step.with_context(|| format!("line {number}"))?))
        })
        .collect()
}

fn step<C>(line: &[&str], command: ReadCommand<C>) -> Result<Step<C>> {
    let is = str::eq_ignore_ascii_case;
    Ok(match (line[0].to_ascii_lowercase().as_str(), &line[1..]) {
        ("sleep", [time]) => Step::Sleep(words::duration(time)?),
        ("sleep", _) => bail!("write `sleep DURATION`, such as `sleep 250ms`"),
        ("down", [port]) => Step::Down(PortName::parse(port)?),
        ("up", [port]) => Step::Up(PortName::parse(port)?),
        (verb @ ("down" | "up"), _) => bail!("write `{verb} NAME/PORT`"),
        ("flap", rest) => {
            let usage = "write `flap NAME/PORT [count N] down DURATION up DURATION`";
            let (port, rest) = rest.split_first().context(usage)?;
            let port = PortName::parse(port)?;
            let [count, down, up] = options(rest, ["count", "down", "up"])?;
            Step::Flap {
                port,
                count: count.map_or(Ok(1), words::count)?,
                down: words::duration(down.context(usage)?)?,
                up: words::duration(up.context(usage)?)?,
            }
        }
        ("packets", [port, word]) if is(word, "clear") => {
            Step::Packets(PortName::parse(port)?, PacketFaults::default())
        }
        ("packets", [port, rest @ ..]) if !rest.is_empty() => {
            Step::Packets(PortName::parse(port)?, packet_faults(rest)?)
        }
        ("packets", _) => bail!(
            "write `packets NAME/PORT [loss P%] [corrupt P%] [duplicate P%] [reorder P%] \
             [delay DURATION] [rate RATE] [seed N]`, or `packets NAME/PORT clear`"
        ),
        ("event", [target, event]) => Step::event(target, event, false)?,
        ("event", [target, event, flag]) if is(flag, "spurious") => {
            Step::event(target, event, true)?
        }
        ("event", _) => bail!("write `event NAME[/PORT] EVENT [spurious]`"),
        _ => Step::Command(command(line)?),
    })
}

fn packet_faults(pairs: &[&str]) -> Result<PacketFaults> {
    let [loss, corrupt, duplicate, reorder, delay, rate, seed] =
        options(pairs, ["loss", "corrupt", "duplicate", "reorder", "delay", "rate", "seed"])?;
    ensure!(
        loss.or(corrupt).or(duplicate).or(reorder).or(delay).or(rate).is_some(),
        "a seed alone does nothing; add loss, corrupt, duplicate, reorder, delay or rate"
    );
    Ok(PacketFaults {
        loss: loss.map_or(Ok(0), words::chance)?,
        duplicate: duplicate.map_or(Ok(0), words::chance)?,
        reorder: reorder.map_or(Ok(0), words::chance)?,
        delay_micros: delay.map_or(Ok(0), words::delay)?,
        seed: seed.map_or(Ok(0), words::seed)?,
        corrupt: corrupt.map_or(Ok(0), words::chance)?,
        rate_kbit: rate.map_or(Ok(0), words::rate)?,
    })
}

/// The values of `KEY VALUE` pairs in any order.
fn options<'a, const N: usize>(words: &[&'a str], keys: [&str; N]) -> Result<[Option<&'a str>; N]> {
    let mut values = [None; N];
    for pair in words.chunks(2) {
        let key = pair[0];
        let index = (keys.iter().position(|known| known.eq_ignore_ascii_case(key)))
            .with_context(|| format!("{key:?} is not one of {}", keys.join(", ")))?;
        let value = pair.get(1).with_context(|| format!("{key:?} needs a value"))?;
        ensure!(values[index].replace(*value).is_none(), "{key:?} is given twice");
    }
    Ok(values)
}

/// Refuses a step that could give no event.
fn track_holds<C>(held: &mut BTreeSet<PortName>, step: Step<C>) -> Result<Step<C>> {
    match &step {
        Step::Down(port) | Step::Flap { port, .. } if held.contains(port) => {
            bail!("the script holds {port} down already; put `up {port}` before this")
        }
        Step::Down(port) => _ = held.insert(port.clone()),
        Step::Up(port) => ensure!(held.remove(port), "no earlier step holds {port} down"),
        _ => {}
    }
    Ok(step)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use uhca_control::event::EventKind;

    use super::*;

    fn parse(bytes: &[u8]) -> Result<Steps<String>> {
        super::parse(bytes, |words| Ok(words.join(" ").to_lowercase()))
    }

    const SAMPLE: &str = "# café\nuhca-script 1\n\nwait open a timeout 2s\ndown a/1 # why\n\
        sleep 5ms\nevent a/1 port-active\nflap a/2 up 1ms count 3 down 2ms\n\
        event a/1 port-err spurious\nevent a device-fatal\n\
        packets a/1 rate 7mbit corrupt 6% seed 5 delay 4us reorder 3% duplicate 2% loss 0.1%\n\
        packets a/1 clear\n";

    #[test]
    fn every_kind_of_step_is_read() {
        let port = |number| PortName { device: "a".into(), number };
        let ms = Duration::from_millis;
        let faults = PacketFaults {
            loss: 1000,
            duplicate: 20_000,
            reorder: 30_000,
            delay_micros: 4,
            seed: 5,
            corrupt: 60_000,
            rate_kbit: 7000,
        };
        let expected = [
            (4, Step::Command("wait open a timeout 2s".to_owned())),
            (5, Step::Down(port(1))),
            (6, Step::Sleep(ms(5))),
            (7, Step::Up(port(1))),
            (8, Step::Flap { port: port(2), count: 3, down: ms(2), up: ms(1) }),
            (9, Step::PortEvent(port(1), EventKind::PortErr)),
            (10, Step::DeviceEvent("a".into(), EventKind::DeviceFatal)),
            (11, Step::Packets(port(1), faults)),
            (12, Step::Packets(port(1), PacketFaults::default())),
        ];
        assert_eq!(parse(SAMPLE.as_bytes()).unwrap(), expected);
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let marked = format!("\u{feff}{SAMPLE}");
        let forms: [Vec<u8>; 8] = [
            marked.replace('\n', "\r\n").into(),
            SAMPLE.replace('\n', "\r").into(),
            SAMPLE.replace(' ', " \t\u{a0}").into(),
            SAMPLE.trim_end().into(),
            SAMPLE.to_uppercase().replace(" A", " a").into(),
            SAMPLE.chars().map(|latin1| latin1 as u8).collect(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ];
        for form in forms {
            assert_eq!(parse(&form).unwrap(), parse(SAMPLE.as_bytes()).unwrap());
        }
    }

    #[test]
    fn an_error_names_its_line_and_cause() {
        let error = |text: &str| format!("{:#}", parse(text.as_bytes()).unwrap_err());
        assert!(error("").starts_with("line 1: a script starts with"));
        assert!(error("\ndown a/1").starts_with("line 2: a script starts with"));
        assert!(error("uhca-script 2").contains("version 1, not \"2\""));
        assert!(error("u\0h\0").contains("UTF-8"));
        for (line, cause) in [
            ("sleep 5", "\"5\" is not a duration"),
            ("down a", "\"a\" names no port"),
            ("down a/2 now", "write `down NAME/PORT`"),
            ("down a/1", "the script holds a/1 down already"),
            ("flap a/1 down 0 up 0", "the script holds a/1 down already"),
            ("up a/2", "no earlier step holds a/2"),
            ("flap a/2 down 1s", "write `flap"),
            ("flap a/2 down 1s down 2s", "\"down\" is given twice"),
            ("flap a/2 count 0 down 0 up 0", "\"0\" is not a count"),
            ("packets a/1", "write `packets"),
            ("packets a/1 loss 5", "\"5\" is not a chance"),
            ("packets a/1 seed 5", "a seed alone does nothing"),
            ("event a/1 device-fatal", "device-fatal concerns a whole device"),
        ] {
            let error = error(&format!("uhca-script 1\ndown a/1\n{line}"));
            assert!(error.starts_with(&format!("line 3: {cause}")), "{error}");
        }
    }
}
