"""Executes a kernel's instructions for all of its threads. The course's `Machine` does the arithmetic."""

import math

import numpy as np
import torch

from cute.simulator.memory import RANK_SHIFT, SHARED_START, VECTOR, Shared, swizzled
from swiglu.course.ptx import kernel
from swiglu.course.ptx.syntax import elements, width

HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
ROW_BYTES = 128  # Each row of the boxes that wgmma reads has this many.


class Grid:
    """One launch. The method `op_name` executes the instruction `name`, and `Machine` executes the rest."""

    def __init__(self, grid, block, cluster, shared_bytes, parameters, memory):
        assert min(grid) > 0 and grid[0] % cluster == 0 and max(grid[1:]) < 2**16 and shared_bytes <= 227 * 1024
        self.machine, self.parameters, self.memory = kernel._launch(grid, tuple(block)), parameters, memory
        self.count, threads = len(self.machine.active), math.prod(block)
        assert threads <= 1024
        self.shared = Shared(math.prod(grid), threads // 32, cluster, shared_bytes)
        self.ordering, self.has_waited, self.read_early = self.shared.ordering, np.zeros(self.count, bool), set()
        # Each warp counts the groups of wgmma that it has committed. What they read is listed until it waits for them.
        self.committed, self.in_flight = np.zeros(self.count // 32, int), []
        self.copies = {}  # These are each warp's `cp.async` that no barrier waits for yet.
        # These instructions wait until so many threads have reached them.
        self.teams = dict.fromkeys(("shfl", "vote", "elect", "mma", "ldmatrix", "tma", "wait", "syncwarp"), 32)
        self.teams |= {"wgmma": 128, "bar": threads, "barrier": threads * cluster}
        self.own_shared = self.machine.active // threads % cluster << RANK_SHIFT
        self.machine.write("__dynamic_shmem__0", SHARED_START + self.own_shared)

    def run(self, program):
        labels = {each.name.removesuffix(":"): i for i, each in enumerate(program) if each.name.endswith(":")}
        counters = np.zeros(self.count, int)  # Each thread has a program counter of its own.
        stops = {*self.teams, *(f"{label}:" for label in labels)}
        while counters.min() < len(program):
            counter, threads = self._next(program, counters)
            # These threads run on by themselves until they branch, or until they might have to wait.
            while True:
                instruction, self.machine.active, counter = program[counter], threads, counter + 1
                if instruction.guard:
                    self.machine.active = threads[self.machine.read(instruction.guard) != 0]
                if branches := instruction.name in ("bra", "ret"):
                    break
                self._execute(instruction)
                if counter == len(program) or program[counter].name in stops:
                    break
            counters[threads] = counter
            if branches:
                counters[self.machine.active] = labels[instruction.target] if instruction.operands else len(program)
        self.ordering.check_ends()
        assert not self.in_flight, "a wgmma was never waited for"
        assert not self.copies, "a cp.async was never waited for"

    def _next(self, program, counters):
        """The earliest instruction that any threads can execute, and those threads."""
        counter = counters.min()
        while counter < len(program):
            team = self.teams.get(program[counter].name, 1)
            threads = np.flatnonzero((counters == counter).reshape(-1, team).all(1).repeat(team))
            if threads.size and program[counter].name == "wait":
                self.machine.active = threads
                threads = threads[self._try_wait(program[counter]).repeat(32)]
            if threads.size:
                return counter, threads
            counter = counters[counters > counter].min(initial=len(program))
        raise AssertionError("some threads wait for others that never come")

    def _execute(self, instruction):
        if self.machine.active.size and not instruction.name.endswith(":"):
            try:
                getattr(self, f"op_{instruction.name}", self.machine.execute)(instruction)
            except Exception as error:
                raise AssertionError(f"{error!r}, at {instruction.opcode} {', '.join(instruction.operands)}") from error

    # Registers

    def _address(self, operand):
        return sum(map(self.machine.read, operand.strip("[] ").replace(" ", "").split("+"))).astype(np.int64)

    def _warps(self):
        return self.machine.active[::32] // 32

    def _read(self, vector, dtype="u4"):
        """A row for each thread, with a column for each register."""
        return np.stack([self.machine.read(register).astype(dtype) for register in elements(vector)], 1)

    def _write(self, vector, rows):
        for register, column in zip(elements(vector), rows.reshape(len(self.machine.active), -1).T, strict=True):
            self.machine.write(register, column)

    def op_parameter(self, instruction):
        self.machine.write(instruction.target, np.array(self.parameters[int(instruction.sources[0])]))

    def op_grid(self, instruction):
        self.launched = tuple(self._read(instruction.target)[0].tolist())

    def op_lop3(self, instruction):
        """Bit 4a + 2b + c of the table is the result for the bits a, b and c."""
        a, b, c, table = map(self.machine.read, instruction.sources)
        terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8))
        self.machine.write(instruction.target, sum(term * (table >> i & 1) for i, term in enumerate(terms)), 32)

    def op_cvt(self, instruction):
        if instruction.opcode != "cvt.rn.f16x2.e4m3x2":
            return self.machine.execute(instruction)
        codes = torch.from_numpy(self._read(instruction.sources[0], "u2").view("u1")).view(torch.float8_e4m3fn)
        self._write(instruction.target, codes.half().numpy().view("u4"))

    def op_dp4a(self, instruction):
        assert instruction.modifiers == ("u32", "u32")
        a, b, c = map(self.machine.read, instruction.sources)
        self.machine.write(instruction.target, c + sum((a >> i & 255) * (b >> i & 255) for i in (0, 8, 16, 24)), 32)

    def op_shf(self, instruction):
        low, high, count = (self.machine.read(source) % 2**32 for source in instruction.sources)
        assert instruction.modifiers[1] == "wrap"
        both = high << 32 | low
        shifted = both >> count % 32 if instruction.modifiers[0] == "r" else both << count % 32 >> 32
        self.machine.write(instruction.target, shifted, 32)

    def op_bmsk(self, instruction):
        first, count = (self.machine.read(source).clip(max=32) for source in instruction.sources)
        assert "clamp" in instruction.modifiers
        self.machine.write(instruction.target, (1 << count) - 1 << first, 32)

    def op_shfl(self, instruction):
        """The second byte of the third source marks the bits of a lane's number that stay its own."""
        values, lanes, limits, _ = (self.machine.read(source).reshape(-1, 32) for source in instruction.sources)
        assert "idx" in instruction.modifiers and (limits % 32 == 31).all()
        own = (limits >> 8).astype(int)
        self._write(
            instruction.target, np.take_along_axis(values, np.arange(32) & own | lanes.astype(int) & ~own & 31, 1)
        )

    def op_vote(self, instruction):
        votes = self.machine.read(instruction.sources[0]).reshape(-1, 32)
        self._write(instruction.target, {"any": np.any, "all": np.all}[instruction.modifiers[1]](votes, 1).repeat(32))

    def op_elect(self, instruction):
        self.machine.write(instruction.target.partition("|")[2], self.machine.active % 32 == 0)

    # Memory

    def _load(self, addresses, size):
        name, storage, places = self.memory.find(addresses, size, size)
        if not self.has_waited[self.machine.active].all():
            self.read_early.add(name)
        return storage[places]

    def op_ld(self, instruction):
        (vector, address), size = instruction.operands, width(instruction.type) // 8
        count = len(elements(vector))
        if "global" in instruction.modifiers:
            data = self._load(self._address(address), size * count)
        else:
            data = self.shared.read(self.machine.active // 32, self._address(address) % 2**32, size * count)
        self._write(vector, data.view(f"{'i' if instruction.type.startswith('s') else 'u'}{size}"))

    def op_st(self, instruction):
        (address, vector), threads = instruction.operands, self.machine.active
        data = self._read(vector, f"u{width(instruction.type) // 8}")
        if "global" not in instruction.modifiers:
            return self.shared.write(threads // 32, self._address(address) % 2**32, data.view("u1"))
        assert self.has_waited[threads].all(), "the kernel before this one may still be running"
        _, storage, places = self.memory.find(self._address(address), data[0].nbytes, data[0].nbytes)
        storage[places] = data.view("u1")

    def op_ldmatrix(self, instruction):
        """Lane 8i + r names row r of matrix i. Transposed, lane 4c + r gets rows 2r and 2r + 1 of each's column c."""
        assert instruction.opcode == "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
        vector, address = instruction.operands
        rows = self.shared.read(self.machine.active // 32, self._address(address) % 2**32, VECTOR).view("u2")
        self._write(vector, rows.reshape(-1, 4, 4, 2, 8).transpose(0, 4, 2, 1, 3).copy().view("u4"))

    def op_cp(self, instruction):
        """A `cp.async` lands only when an mbarrier is told to wait for it, and then counts as that barrier's write."""
        warps = self.machine.active // 32
        if "mbarrier" not in instruction.modifiers:
            to, source, size, is_absent = instruction.operands
            exists, data = self.machine.read(is_absent) == 0, np.zeros((len(warps), int(size)), np.uint8)
            if exists.any():
                data[exists] = self._load(self._address(source)[exists], int(size))
            for warp in np.unique(warps):
                self.copies.setdefault(warp, []).append((self._address(to)[warps == warp] % 2**32, data[warps == warp]))
            return
        addresses = self._address(instruction.target)[::32] % 2**32
        barriers = {warp: self.ordering.barrier(warp, at) for warp, at in zip(warps[::32], addresses, strict=True)}
        assert "noinc" not in instruction.modifiers
        assert not any(barrier.arrivals for barrier in barriers.values()), "the phase may have ended"
        for warp, barrier in barriers.items():
            for to, data in self.copies.pop(warp, ()):
                self.shared.write(np.full(len(to), warp), to, data, barrier)

    def op_mapa(self, instruction):
        address, rank = map(self.machine.read, instruction.sources)
        self.machine.write(instruction.target, address % 2**RANK_SHIFT + (rank << RANK_SHIFT))

    def op_tma(self, instruction):
        """A warp loads one box. What lies outside the matrix arrives as zeros."""
        operands = np.hstack([self._read(vector, "i8") for vector in instruction.operands]).reshape(-1, 32, 14)
        assert (operands == operands[:, :1]).all(), "the lanes of a warp disagree"
        for warp, (to, barrier, rows, row_bytes, start, *rest) in zip(
            self._warps(), operands[:, 0].tolist(), strict=True
        ):
            corner, sizes, strides = np.reshape(rest, (3, 3))
            assert to % ROW_BYTES == start % VECTOR == strides[0] % VECTOR == 0 and rows <= 256
            run = math.gcd(sizes[1], VECTOR)  # A row may end inside a vector.
            offsets = np.arange(0, rows * row_bytes, run)
            places = corner + np.stack([*np.divmod(offsets, row_bytes), 0 * offsets], 1)
            inside, data = ((places >= 0) & (places < sizes)).all(1), np.zeros((len(offsets), run), np.uint8)
            if inside.any():
                data[inside] = self._load(start + places[inside] @ strides, run)
            barrier, vectors = self.ordering.barrier(warp, barrier), swizzled(to + offsets[:: VECTOR // run], row_bytes)
            self.shared.write(np.full(len(vectors), warp), vectors, data.reshape(-1, VECTOR), barrier)
            barrier.receive(data.size)

    # Synchronisation

    def op_mbarrier(self, instruction):
        is_init = instruction.modifiers[0] == "init"
        assert is_init or instruction.modifiers[0] == "arrive"
        address, number = instruction.operands if is_init else instruction.sources
        each = self.machine.active // 32, self._address(address) % 2**32, self.machine.read(number)
        for warp, address, number in zip(*(values.tolist() for values in each), strict=True):
            if is_init:
                self.ordering.create_barrier(warp, address, number)
            else:
                assert "expect_tx" in instruction.modifiers or number == 1
                self.ordering.arrive(warp, address, number if "expect_tx" in instruction.modifiers else 0)

    def _try_wait(self, instruction):
        """Whether each warp may go on."""
        addresses, parities = self._address(instruction.target) % 2**32, self.machine.read(instruction.sources[0])
        return np.array(list(map(self.ordering.try_wait, self._warps(), addresses[::32], parities[::32])))

    def op_wait(self, instruction):
        """`_next` has already held back the threads that must wait."""

    op_syncwarp = op_wait

    def op_bar(self, instruction):
        assert instruction.opcode == "bar.sync" and instruction.operands == ("0",)
        self.ordering.meet(self._warps(), self.teams["bar"] // 32)

    def op_barrier(self, instruction):
        assert instruction.opcode in ("barrier.cluster.arrive", "barrier.cluster.wait")  # They release and acquire.
        if "wait" in instruction.modifiers:
            self.ordering.meet(self._warps(), self.teams["barrier"] // 32)

    def op_fence(self, instruction):
        if instruction.modifiers[:2] == ("proxy", "async"):
            self.ordering.fence(np.unique(self.machine.active // 32))

    def op_griddepcontrol(self, instruction):
        self.has_waited[self.machine.active] |= "wait" in instruction.modifiers

    # Tensor cores

    def op_mma(self, instruction):
        """Lane 4n + c holds B's column n: the rows 2c and 2c + 1 in one register, and 8 further on in the other."""
        assert instruction.modifiers[2:6] == ("m16n8k16", "row", "col", "f32")
        (d, a, b, c), dtype = instruction.operands, HALVES[instruction.modifiers[6]]
        columns = _floats(self._read(b), dtype).view(-1, 8, 4, 2, 2).transpose(2, 3).reshape(-1, 8, 16)
        self._multiply(d, a, columns, c, dtype)

    def op_wgmma(self, instruction):
        """The sums arrive at once, since ptxas guards registers itself. Shared memory is read until the wait."""
        if "mma_async" in instruction.modifiers:
            self._start_wgmma(instruction)
        elif "commit_group" in instruction.modifiers:
            self.committed[self._warps()] += 1
        elif "wait_group" in instruction.modifiers:
            first_allowed = np.zeros_like(self.committed)
            first_allowed[self._warps()] = self.committed[self._warps()] - int(instruction.target)
            reads, self.in_flight = self.in_flight, []
            for warps, addresses, groups in reads:
                if (due := groups < first_allowed[warps]).any():
                    self.shared.read(warps[due], addresses[due], VECTOR, is_async=True)
                if not due.all():
                    self.in_flight.append((warps[~due], addresses[~due], groups[~due]))

    def _start_wgmma(self, instruction):
        d, a, descriptor, accumulate, *rest = instruction.operands
        n, dtype = 2 * len(elements(d)), HALVES[instruction.modifiers[-1]]
        assert f"m64n{n}k16" in instruction.modifiers and self.machine.read(accumulate).all()
        assert rest == ["1", "1", "0"]  # Nothing is negated, and B is K-major.
        descriptors = self.machine.read(descriptor).reshape(-1, 128)
        assert (descriptors == descriptors[:, :1]).all() and (descriptors >> 46 == 1 << 16).all()  # It is swizzled.
        # Each warp reads all of B: 16 bytes at a time, from rows that are 128 bytes apart within each eight.
        start, stride = ((descriptors.reshape(-1, 32)[:, :1] >> bit & 0x3FFF).astype(int) * 16 for bit in (0, 32))
        (row, half), warps = np.divmod(np.arange(2 * n), 2), self._warps().repeat(2 * n)
        addresses = swizzled(start + row // 8 * stride + row % 8 * ROW_BYTES + half * VECTOR).ravel()
        addresses += self.own_shared[32 * warps]
        columns = _floats(self.shared.read(warps, addresses, VECTOR, is_async=True), dtype)
        self._multiply(d, a, columns.view(-1, n, 16), d, dtype)
        self.in_flight.append((warps, addresses, self.committed[warps]))

    def _multiply(self, d, a, columns, c, dtype):
        """Each warp's D = A·B + C, for 16 rows. `columns` is B, as [warp, n, k].

        Of each 8 × 8 block, lane 4r + c holds the columns 2c and 2c + 1 of row r. Blocks go down, and then across.
        """
        rows = _floats(self._read(a), dtype).view(-1, 8, 4, 2, 2, 2).permute(0, 4, 1, 3, 2, 5).reshape(-1, 16, 16)
        products = (rows @ columns.mT).view(len(rows), 2, 8, -1, 4, 2).permute(0, 2, 4, 3, 1, 5)
        before = _floats(self._read(c), torch.float32)
        self._write(d, (before + products.reshape(before.shape)).float().numpy().view("u4"))


def _floats(words, dtype):
    return torch.from_numpy(words.view("i4")).view(dtype).double()
