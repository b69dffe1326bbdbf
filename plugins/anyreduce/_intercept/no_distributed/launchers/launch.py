"""Stands in for torch.distributed.launch, torchrun's forerunner, which passes --local-rank."""

from anyreduce._intercept.no_distributed.launchers import run


def main() -> None:
    run.main("--local-rank-argument")


if __name__ == "__main__":
    main()
