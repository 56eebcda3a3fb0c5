! Fortran's handles are indexes into Open MPI's tables, for requests and messages too.
program ring
  use mpi_f08
  implicit none
  integer :: rank, round, first, third
  integer, asynchronous :: second, out
  type(MPI_Request) :: requests(3)
  type(MPI_Message) :: message
  type(MPI_Status) :: status

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Send_init(out, 1, MPI_INTEGER, ieor(rank, 2), 2, MPI_COMM_WORLD, requests(3))
  do round = 1, 100
    out = 10 * round + rank
    call MPI_Irecv(second, 1, MPI_INTEGER, ieor(rank, 2), 2, MPI_COMM_WORLD, requests(1))
    call MPI_Isend(out, 1, MPI_INTEGER, ieor(rank, 1), 1, MPI_COMM_WORLD, requests(2))
    call MPI_Start(requests(3))
    call MPI_Mprobe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, message, status)
    call MPI_Mrecv(first, 1, MPI_INTEGER, message, MPI_STATUS_IGNORE)
    call MPI_Waitall(3, requests, MPI_STATUSES_IGNORE)
    call MPI_Allreduce(rank, third, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
    if (first /= 10 * round + status%MPI_SOURCE .or. third /= 6) error stop "a wrong message"
    if (second /= 10 * round + ieor(rank, 2)) error stop "a wrong persistent message"
    if (requests(1) /= MPI_REQUEST_NULL .or. requests(2) /= MPI_REQUEST_NULL) error stop "a live handle"
  end do
  call MPI_Request_free(requests(3))
  call MPI_Finalize()
  if (rank == 0) print *, "passed"
end program
