// SPDX-License-Identifier: GPL-2.0

//! Firmware models of three Mellanox adapters, served to QEMU over vfio-user.
//!
//! See `Documentation/emulated-adapters.rst`.

mod command;
mod control;
mod engine;
mod fault;
mod field;
mod firmware;
mod hcr;
mod host;
mod icm;
mod link;
mod mad;
mod memory;
mod mlx5;
mod objects;
mod pci;
mod qp;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use firmware::Firmware;
use link::Link;

const USAGE: &str =
    "usage: rdmastress-hca --model mthca|mlx4|mlx5 [--link ib|roce|down] --socket PATH";

fn model(name: &str, link: Link) -> Result<Box<dyn Firmware>, String> {
    match name {
        "mthca" | "mlx4" if link == Link::Roce => Err(format!(
            "the {name} model has only InfiniBand ports; --link roce needs mlx5"
        )),
        "mthca" => Ok(Box::new(hcr::Model::new(&hcr::Arbel, link))),
        "mlx4" => Ok(Box::new(hcr::Model::new(&hcr::ConnectX3, link))),
        "mlx5" => Ok(Box::new(mlx5::Model::new(link))),
        _ => Err(format!("no model is called '{name}'")),
    }
}

fn options(mut args: impl Iterator<Item = String>) -> Result<(Box<dyn Firmware>, PathBuf), String> {
    let mut name = None;
    let mut link = Link::default();
    let mut socket = None;
    while let Some(option) = args.next() {
        let mut value = || args.next().ok_or(format!("{option} needs a value"));
        match option.as_str() {
            "--model" => name = Some(value()?),
            "--link" => link = value()?.parse()?,
            "--socket" => socket = Some(PathBuf::from(value()?)),
            _ => return Err(format!("unknown option '{option}'")),
        }
    }
    Ok((
        model(&name.ok_or("--model is missing")?, link)?,
        socket.ok_or("--socket is missing")?,
    ))
}

fn main() -> ExitCode {
    let (firmware, socket) = match options(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(error) => {
            eprintln!("rdmastress-hca: {error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    match server::serve(firmware, &socket) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rdmastress-hca: {}: {error}", socket.display());
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(line: &str) -> Option<String> {
        options(line.split(' ').map(String::from)).err()
    }

    #[test]
    fn only_mlx5_has_roce() {
        assert_eq!(refusal("--link roce --model mlx5 --socket s"), None);
        assert_eq!(refusal("--model mlx4 --link down --socket s"), None);
        let refused = refusal("--model mlx4 --link roce --socket s").unwrap();
        assert!(refused.contains("needs mlx5"), "{refused}");
        let refused = refusal("--model mlx5 --link up --socket s").unwrap();
        assert!(refused.contains("unknown link 'up'"), "{refused}");
    }
}
