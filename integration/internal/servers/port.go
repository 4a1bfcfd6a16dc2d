package servers

import (
	"fmt"
	"os"
	"strconv"
	"syscall"
)

const loopback = "127.0.0.1"

// reservePort holds a free port until Close, with a socket that is bound but
// never listens. The server can still bind it, through SO_REUSEADDR, but the
// kernel gives it to nobody else, even between Stop and Start.
func (s *Server) reservePort() (port string, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("servers: reserve a port: %w", err)
		}
	}()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	s.held = append(s.held, os.NewFile(uintptr(fd), "port"))
	if err := syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}); err != nil {
		return "", err
	}
	if err := syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1); err != nil {
		return "", err
	}
	addr, err := syscall.Getsockname(fd)
	if err != nil {
		return "", err
	}
	return strconv.Itoa(addr.(*syscall.SockaddrInet4).Port), nil
}
